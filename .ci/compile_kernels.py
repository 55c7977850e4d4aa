# SPDX-License-Identifier: Apache-2.0
"""Compiles, without linking, each source file of a GPU build folder that has a kernel."""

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
RULES = CHECKOUT / "src" / "rules"
LAUNCH = re.compile(r"\bparallel_(for|reduce|scan)\b|\bKokkosBlas::")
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

    def has_update_kernel(self) -> bool:
        return self.path.parent == RULES and self.mentions(update_kernels.UPDATE_KERNEL)


def compile_source(source: Source, inspect: bool) -> bool:
    inspect = inspect and source.has_update_kernel()
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        command = source.command.copy()
        command[command.index("-o") + 1] = f"{scratch}/object.o"
        environment = os.environ.copy()
        if inspect:  # past nvcc_wrapper, which would hand these to the host compiler
            environment["NVCC_APPEND_FLAGS"] = f"-Xptxas -v --keep --keep-dir {scratch}"
        result = subprocess.run(
            command, cwd=source.folder, env=environment, capture_output=True, text=True
        )
        if result.returncode != 0:
            faults = [result.stdout + result.stderr]
        elif inspect:
            ptx = "".join(file.read_text() for file in Path(scratch).glob("*.ptx"))
            faults = update_kernels.faults(ptx, result.stdout + result.stderr)
        else:
            faults = []
    outcome = "FAILED" if faults else "inspected" if inspect else "compiled"
    name = source.path.relative_to(CHECKOUT)
    print("\n".join([f"{outcome} {name} in {time.monotonic() - start:.0f} s", *faults]), flush=True)
    return not faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a folder with compile_commands.json")
    parser.add_argument("--inspect", action="store_true", help="check nvcc's update kernels")
    parser.add_argument("--only", default="", help="a pattern that the file's path must hold")
    arguments = parser.parse_args()

    entries = json.loads((arguments.build / "compile_commands.json").read_text())
    sources = {
        entry["file"]: Source(
            Path(entry["file"]), entry["directory"], shlex.split(entry["command"])
        )
        for entry in entries
        if entry["file"].endswith(".cpp") and re.search(arguments.only, entry["file"])
    }
    chosen = [source for source in sources.values() if source.mentions(LAUNCH)]
    if not chosen:
        sys.exit("no source file has a kernel")
    if arguments.inspect and not any(source.has_update_kernel() for source in chosen):
        sys.exit(f"no update kernel to inspect in {RULES}")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = list(pool.map(partial(compile_source, inspect=arguments.inspect), chosen))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
