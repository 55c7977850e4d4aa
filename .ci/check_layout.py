# SPDX-License-Identifier: Apache-2.0
"""Fails on an include that goes against the order of the folders in docs/architecture.md."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
SOURCES = CHECKOUT / "src"
INCLUDE = re.compile(r'^\s*#\s*include\s*["<](.+?)[">]', re.MULTILINE)
ORDER = re.findall(
    r"^\| `(\w+)/` \|", (CHECKOUT / "docs/architecture.md").read_text(), re.MULTILINE
)
# Folders that use less than the order allows.
ONLY = {
    "plan": {"plan"},
    "linalg": {"backend", "plan", "formats", "device", "linalg"},
    "hdf5": {"backend", "plan", "formats", "device", "comm", "hdf5"},
}
HDF5_ORDER = ["bytes", "format", "files"]
INSTALLED = ORDER[: ORDER.index("kernels") + 1]


def faults_of(file: Path) -> Iterator[str]:
    folder = file.relative_to(SOURCES).parts[0]
    if folder not in ORDER:
        yield "lies in a folder that docs/architecture.md does not list"
        return
    allowed = ONLY.get(folder, set(ORDER[: ORDER.index(folder) + 1]))
    for name in INCLUDE.findall(file.read_text()):
        if folder == "plan" and re.match(r"Kokkos|mpi", name):
            yield f"includes {name}, but plan/ works on sizes alone"
        is_relative = (file.parent / name).is_file()
        header = ((file.parent if is_relative else SOURCES) / name).resolve()
        if not header.is_file():
            continue
        if (used := header.relative_to(SOURCES).parts[0]) not in allowed:
            yield f"includes {name}, but {folder}/ may not use {used}/"
        parts = file.parent.name, header.parent.name
        if set(parts) <= set(HDF5_ORDER) and HDF5_ORDER.index(parts[1]) > HDF5_ORDER.index(
            parts[0]
        ):
            yield f"includes {name}, but {parts[0]}/ may not use {parts[1]}/"
        if folder in INSTALLED and file.suffix == ".hpp" and not is_relative:
            yield f"includes {name}; it is installed, so the path must be relative to it"


def main() -> int:
    faults = [
        f"{file.relative_to(CHECKOUT)}: {fault}\n"
        for file in sorted(SOURCES.glob("*/**/*.[ch]pp*"))
        if not file.name.endswith(".hpp.in")
        for fault in faults_of(file)
    ]
    sys.stderr.writelines(faults)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
