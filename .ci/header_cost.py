# SPDX-License-Identifier: Apache-2.0
"""Prints what our headers add to compiling a file that includes Kokkos."""

import json
import resource
import shlex
import subprocess
import sys
from pathlib import Path


def processor_seconds(command: list[str], source: str) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, input=source, text=True, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def compile_command(build: Path, file: str) -> list[str]:
    """The compiler and the flags that a source file gets."""
    entries = json.loads((build / "compile_commands.json").read_text())
    words = next(shlex.split(e["command"]) for e in entries if e["file"].endswith(file))
    return words[: words.index("-o")]


def main(build: Path) -> None:
    command = [
        *compile_command(build, "minimal.cpp"),
        "-O2",
        "-o",
        "/dev/null",
        "-c",
        "-x",
        "c++",
        "-",
    ]
    kokkos = "#include <Kokkos_Core.hpp>\n"
    ours = kokkos + "#include <fusestep/fusestep.hpp>\n"
    runs = [(processor_seconds(command, kokkos), processor_seconds(command, ours)) for _ in "123"]
    alone, both = map(min, zip(*runs, strict=True))  # other work on the machine only ever adds
    print(f"headers: Kokkos takes {alone:.2f} s, and ours add {both - alone:.2f} s")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
