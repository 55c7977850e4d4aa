# SPDX-License-Identifier: Apache-2.0
"""Checks the manual's code and links, given the folder of a build with the Python package."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

from header_cost import compile_command

CHECKOUT = Path(__file__).resolve().parent.parent
PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

# What the snippets take for granted.
CPP_NAMES = """
#include <fusestep/fusestep.hpp>
#include <ranges>
struct Gradient { Kokkos::View<float*> w, dw; void operator()(int) const; };
extern Kokkos::DefaultExecutionSpace exec;
extern fusestep::Group group;
extern fusestep::Optimizer optimizer;
extern fusestep::Folder folder;
extern MPI_Comm comm;
extern std::int64_t epoch, epochs;
extern std::string rng_state;
extern Kokkos::View<double***> wave;
extern fusestep::Piece my_block;
extern std::vector<std::string> layers;
void train_one_epoch(), forward(const std::string&), backward(const std::string&);
"""
PYTHON_NAMES = """
import fusestep, numpy, torch
from mpi4py.MPI import COMM_WORLD as comm
model, w, dw = torch.nn.Linear(2, 2), numpy.zeros(3), numpy.ones(3)
group = fusestep.Group("weights", fusestep.Adam()).add("fc1.w", w, dw)
fusestep.save(fusestep.Optimizer([group]), "run.h5")
"""


def blocks(*languages: str) -> list[str]:
    found = (block for page in PAGES for block in BLOCK.findall(page.read_text()))
    return [code for language, code in found if language in languages]


def anchors(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def faults_in_text() -> list[str]:
    faults = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                faults.append(f"{page.name} links to {path}#{anchor}, which is not there")
    tested = (CHECKOUT / ".ci/consumer/CMakeLists.txt").read_text()
    lines = (line for code in blocks("cmake") for line in code.splitlines())
    return faults + [f"the consumer lacks {line}" for line in lines if line not in tested]


def main(build: Path) -> int:
    # A snippet that starts with an include is a file. Any other is the body of a function.
    functions = (
        code if code.startswith("#include") else f"void snippet_{k}() {{\n{code}}}\n"
        for k, code in enumerate(blocks("cpp"))
    )
    cpp = [*compile_command(build, "ademamix/main.cpp"), "-w", "-fsyntax-only", "-xc++", "-"]
    python = ["env", f"PYTHONPATH={build.resolve() / 'python'}", sys.executable, "-"]
    checks = [
        (cpp, [CPP_NAMES, *functions]),
        (python, [PYTHON_NAMES, *blocks("python")]),
        (["shellcheck", "--shell=bash", "--severity=warning", "-"], blocks("sh", "bash")),
    ]
    faults = faults_in_text()
    with tempfile.TemporaryDirectory() as scratch:
        for command, parts in checks:
            if subprocess.run(command, input="".join(parts), text=True, cwd=scratch).returncode:
                faults.append(f"the manual's code fails in {' '.join(command[:3])}")
    print("\n".join(faults) or f"docs: {len(PAGES)} pages are sound")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
