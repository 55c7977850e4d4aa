# SPDX-License-Identifier: Apache-2.0
"""Checks that our headers add at most a second to compiling a file that includes Kokkos."""

import json
import resource
import shlex
import statistics
import subprocess
import sys
from pathlib import Path


def processor_seconds(command: list[str], source: str) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, input=source, text=True, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def compile_command(build: Path) -> list[str]:
    """The compiler and the flags that the minimal example gets."""
    entries = json.loads((build / "compile_commands.json").read_text())
    words = next(shlex.split(e["command"]) for e in entries if e["file"].endswith("minimal.cpp"))
    return words[: words.index("-o")]


def main(build: Path) -> int:
    command = [*compile_command(build), "-O2", "-o", "/dev/null", "-c", "-x", "c++", "-"]
    kokkos = "#include <Kokkos_Core.hpp>\n"
    ours = kokkos + "#include <fusestep/fusestep.hpp>\n"
    runs = [(processor_seconds(command, kokkos), processor_seconds(command, ours)) for _ in "123"]
    base = statistics.median(alone for alone, _ in runs)
    added = statistics.median(both - alone for alone, both in runs)
    print(f"headers: Kokkos takes {base:.2f} s, and ours add {added:.2f} s")
    return 0 if added <= 1 else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
