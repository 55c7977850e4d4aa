# SPDX-License-Identifier: Apache-2.0
"""Rewrites the regions of the sources that are generated from the tables of settings.

A region starts with a comment such as `begin generated in_cpp.declarations: Schedule Average`,
which names the function that writes it and that function's arguments.
"""

import argparse
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

from table import CHECKOUT, Table

REGION = re.compile(
    r"(^[^\n]*begin generated (\w+)\.(\w+)(?:: ([\w ]*\w))?[^\n]*\n).*?(?=^[^\n]*end generated)",
    re.MULTILINE | re.DOTALL,
)


def formatted(file: Path, text: str) -> str:
    if file.suffix == ".py":
        command = ["ruff", "format", f"--stdin-filename={file}"]
    elif file.suffix in (".h", ".hpp", ".cpp"):
        command = ["clang-format", f"--assume-filename={file}"]
    else:
        return text
    result = subprocess.check_output(command, input=text, text=True, cwd=CHECKOUT)
    # clang-format needs several rounds for a macro that lists calls.
    return text if result == text else formatted(file, result)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="only list the files that are stale")
    arguments = parser.parse_args()
    table = Table()

    def region(found: re.Match[str]) -> str:
        write = getattr(import_module(found[2]), found[3])
        return found[1] + "".join(write(table, (found[4] or "").split()))

    stale = 0
    for file in sorted([*CHECKOUT.glob("include/**/*.h*"), *CHECKOUT.glob("src/**/*.*")]):
        if "__pycache__" in file.parts or not REGION.search(old := file.read_text()):
            continue
        if (new := formatted(file, REGION.sub(region, old))) == old:
            continue
        if arguments.check:
            print(f"{file.relative_to(CHECKOUT)} is stale; run scripts/dev generate")
            stale += 1
        else:
            file.write_text(new)
    return 1 if stale else 0


if __name__ == "__main__":
    sys.exit(main())
