# SPDX-License-Identifier: Apache-2.0
"""Compiles, without linking, the library and the bindings in a GPU build folder, and each other
source file there that has a kernel or calls NCCL."""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import update_kernels

CHECKOUT = Path(__file__).resolve().parent.parent
LAUNCH = re.compile(r"\bparallel_(for|reduce|scan)\b|\bKokkosBlas::|\bncclComm_t\b")
INSPECTED_FUNCTOR = re.compile(r"\b(SweepKernel|Measure)\b")
STATISTICS = re.compile(r"^(ptxas info|\s+\d+ bytes stack frame).*\n", re.MULTILINE)
INCLUDE = re.compile(r'^\s*#\s*include\s*["<](.+?)[">]', re.MULTILINE)


@dataclass
class Source:
    path: Path
    folder: str
    command: list[str]

    def mentions(self, pattern: re.Pattern[str]) -> bool:
        """Whether the pattern is in this file or in a header of ours under it."""
        search = [Path(word[2:]) for word in self.command if word.startswith("-I")]
        pending, seen = [self.path], {self.path}
        while pending:
            file = pending.pop()
            text = file.read_text()
            if pattern.search(text):
                return True
            for name in INCLUDE.findall(text):
                for header in ((folder / name).resolve() for folder in [file.parent, *search]):
                    if header.is_file() and header not in seen:
                        seen.add(header)
                        pending.append(header)
        return False

    def is_built_under(self, *folders: str) -> bool:
        return self.command[self.command.index("-o") + 1].startswith(folders)

    def is_of_product(self) -> bool:
        """nanobind's own sources are not ours."""
        return self.is_built_under("src/") and "nanobind-static" not in " ".join(self.command)


def run_compiler(source: Source, scratch: Path, *flags: str, **variables: str) -> str:
    """Returns what it printed."""
    command = [*source.command, *flags]
    command[command.index("-o") + 1] = str(scratch / "object.o")
    return subprocess.check_output(
        command, cwd=source.folder, env=os.environ | variables, stderr=subprocess.STDOUT, text=True
    )


# Both compilers check the host's side without making code for it, since nothing is linked.


def compile_cuda(source: Source, scratch: Path, inspect: bool) -> list[update_kernels.Finding]:
    # Less optimisation takes longer, and -fdevice-syntax-only misses a kernel's calls of host code.
    flags = f"-Xptxas -v --keep --keep-dir {scratch}" if inspect else ""
    # This goes past nvcc_wrapper, which would hand the flags to the host compiler.
    log = run_compiler(source, scratch, NVCC_APPEND_FLAGS=f"-Xcompiler -fsyntax-only {flags}")
    code = "".join(file.read_text() for file in scratch.glob("*.ptx"))
    return update_kernels.inspect_cuda(code, log)


def compile_hip(source: Source, scratch: Path, inspect: bool) -> list[update_kernels.Finding]:
    check_only = ["-fsyntax-only", "-Qunused-arguments"]
    run_compiler(source, scratch, "--cuda-host-only", *check_only)
    flags = ["-O3", "-Rpass-analysis=kernel-resource-usage"] if inspect else ["-O1"]
    # Their rules take long, and the tests have code made for the same ones. Unlike nvcc's check,
    # Clang's finds a kernel's calls of host code.
    if source.is_built_under("benchmarks/", "examples/"):
        flags = check_only
    return update_kernels.inspect_hip(run_compiler(source, scratch, "--cuda-device-only", *flags))


def compile_source(source: Source, inspect: bool) -> list[update_kernels.Finding] | None:
    """None if it fails."""
    start, name = time.monotonic(), source.path.relative_to(CHECKOUT)
    is_hip = any(word.startswith("--offload-arch") for word in source.command)
    inspect = inspect and source.is_of_product() and source.mentions(INSPECTED_FUNCTOR)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            findings = (compile_hip if is_hip else compile_cuda)(source, Path(scratch), inspect)
    except subprocess.CalledProcessError as error:
        print(f"FAILED {name}\n{STATISTICS.sub('', error.output)}", flush=True)
        return None
    print(f"compiled {name} in {time.monotonic() - start:.0f} s", flush=True)
    return findings


def report(findings: list[update_kernels.Finding]) -> bool:
    for finding in findings:
        print(f"{finding.registers:4} registers: {finding.name}")
        for fault in finding.faults:
            print(f"FAILED: it {fault}")
    return not any(finding.faults for finding in findings)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a folder with compile_commands.json")
    parser.add_argument("--inspect", action="store_true", help="check the step's kernels")
    parser.add_argument("--only", help="a pattern that the file or one that it includes must hold")
    arguments = parser.parse_args()

    entries = json.loads((arguments.build / "compile_commands.json").read_text())
    sources = {
        entry["file"]: Source(
            Path(entry["file"]), entry["directory"], shlex.split(entry["command"])
        )
        for entry in entries
        if entry["file"].endswith((".cpp", ".cxx"))
    }
    chosen = [each for each in sources.values() if each.is_of_product() or each.mentions(LAUNCH)]
    if arguments.only:
        chosen = [source for source in chosen if source.mentions(re.compile(arguments.only))]
    if not chosen:
        sys.exit("no source file to compile")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(partial(compile_source, inspect=arguments.inspect), chosen))

    findings = [finding for result in results for finding in result or []]
    missing = update_kernels.REQUIRED_KERNELS - {finding.name for finding in findings}
    if arguments.inspect and not arguments.only and missing:
        sys.exit(f"found no kernel {sorted(missing)} to inspect")
    return 0 if report(findings) and None not in results else 1


if __name__ == "__main__":
    sys.exit(main())
