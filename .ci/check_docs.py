# SPDX-License-Identifier: Apache-2.0
"""Runs the manual's examples, given the folder of a build with the Python package.

A page's examples share their names, as they do for a reader. In C++, each later one is a block in
the scope of the first. `scripts/dev site` checks the links.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from header_cost import compile_command

CHECKOUT = Path(__file__).resolve().parent.parent
PAGES = sorted([*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/*.md")])
TUTORIALS = {
    CHECKOUT / f"docs/tutorial-{name}.md": CHECKOUT / "examples/tutorial" / name
    for name in ("kokkos", "fortran", "pytorch")
}
GUIDES = [page for page in PAGES if page not in TUTORIALS]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

CPP_PROGRAM = """
#include <fusestep/fusestep.hpp>
#include <cstdio>
#include <ranges>
{declarations}
int main() {{
  int granted = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &granted);
  Kokkos::initialize();
  {pages}
  Kokkos::finalize();
  MPI_Finalize();
}}
"""


def blocks(pages: list[Path], *languages: str) -> list[str]:
    found = (block for page in pages for block in BLOCK.findall(page.read_text()))
    return [code for language, code in found if language in languages]


def run(*command: str | Path, text: str = "") -> str:
    return subprocess.check_output(command, input=text, text=True, timeout=600)


def run_cpp(build: Path) -> None:
    declarations, pages = [], []
    for page in GUIDES:
        examples = blocks([page], "cpp")
        declarations += [code for code in examples if code.startswith("#include")]
        if bodies := [code for code in examples if code not in declarations]:
            later = "".join(f"{{\n{code}}}\n" for code in bodies[1:])
            pages.append(f"{{ // {page.name}\n{bodies[0]}{later}}}\n")
    program = CPP_PROGRAM.format(declarations="".join(declarations), pages="".join(pages))
    run("cmake", "--install", build, "--prefix", "prefix")
    libraries = shlex.split(run("pkg-config", "--libs", "prefix/lib/pkgconfig/fusestep.pc"))
    compiler = [*compile_command(build, "ademamix/main.cpp"), "-w", "-O0"]
    run(*compiler, "-xc++", "-", "-xnone", "-o", "examples", *libraries, text=program)
    run("./examples")


def run_python() -> None:
    """One process runs all pages, since importing PyTorch is slow."""
    pages = (("".join(blocks([page], "python")), page.name) for page in GUIDES)
    run(sys.executable, text="".join(f"exec(compile(*{page!r}, 'exec'), {{}})\n" for page in pages))


def faults_in_tutorial(page: Path) -> Iterator[str]:
    """Runs each command of the page, and compares what it prints."""
    shutil.copytree(TUTORIALS[page], ".", dirs_exist_ok=True)
    for entry in re.split(r"^\$ ", "".join(blocks([page], "console")), flags=re.MULTILINE)[1:]:
        command, expected = entry.split("\n", 1)
        if (printed := run(*shlex.split(command))) != expected:
            yield f"{page.name}: `{command}` prints\n{printed}"


def faults_in_excerpts(excerpts: list[str], files: list[Path]) -> Iterator[str]:
    """Code that is not run here must be a copy of code that is run elsewhere."""
    sources = [file.read_text().split() for file in files if file.is_file()]
    for excerpt in excerpts:
        if not any(" ".join(excerpt.split()) in " ".join(words) for words in sources):
            yield f"no tested file has this code:\n{excerpt}"


def faults_in_copies() -> Iterator[str]:
    for page, folder in TUTORIALS.items():
        yield from faults_in_excerpts(
            blocks([page], "cpp", "fortran", "python"), list(folder.iterdir())
        )
    programs = [blocks(GUIDES, language)[0] for language in ("c", "fortran")]
    yield from faults_in_excerpts(programs, list(CHECKOUT.glob("examples/*/minimal.*")))
    build_lines = "".join(blocks(PAGES, "cmake", "make")).splitlines()
    yield from faults_in_excerpts(build_lines, list(CHECKOUT.glob(".ci/consumer/*")))


def faults_in_versions(build: Path) -> Iterator[str]:
    version = run(build / "fusestep-inspect", "--version").split()[1]
    for name, line in ("CITATION.cff", f"version: {version}"), ("CHANGELOG.md", f"## {version}"):
        if line not in (CHECKOUT / name).read_text().splitlines():
            yield f"{name} lacks the line `{line}`"


def main(build: Path) -> int:
    os.environ["PATH"] += f":{build}" + "".join(
        f":{build}/examples/tutorial/{folder.name}" for folder in TUTORIALS.values()
    )
    os.environ |= {
        "PYTHONPATH": str(build / "python"),
        "OMP_NUM_THREADS": "1",
        "OMPI_MCA_mpi_yield_when_idle": "1",
    }
    faults = [*faults_in_copies(), *faults_in_versions(build)]
    shell = "".join(blocks(PAGES, "sh", "bash"))
    shellcheck = ["shellcheck", "--shell=bash", "--severity=warning", "-"]
    subprocess.run(shellcheck, input=shell, text=True, check=True)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        run_cpp(build)
        shutil.rmtree("checkpoints")  # the examples in Python start a folder of that name too
        run_python()
        faults += [fault for page in TUTORIALS for fault in faults_in_tutorial(page)]
    print("\n".join(faults) or f"docs: the examples of {len(PAGES)} pages run")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve()))
