# SPDX-License-Identifier: Apache-2.0
"""Builds the manual as a site in build/site, and fails if any link in it is broken."""

import re
import shutil
import sys
from pathlib import Path

import c_references
import fortran_reference
import manual_pages
import python_reference
import site_links
import source_pages
from sphinx.cmd.build import build_main

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parent.parent
SITE = CHECKOUT / "build/site"
WORK = CHECKOUT / "build/site-work"
# Sphinx reads this folder. It has the checkout's layout, so the pages' links need no rewriting.
PAGES = WORK / "pages"


def write_references() -> list[str]:
    """Returns the names of the pages."""
    cpp, c = c_references.pages(CHECKOUT, WORK)
    references = {
        "reference/cpp": cpp,
        "reference/c": c,
        "reference/fortran": fortran_reference.page(CHECKOUT, WORK),
        "reference/python": python_reference.page(CHECKOUT),
    }
    (PAGES / "reference").mkdir(parents=True)
    for name, text in references.items():
        (PAGES / f"{name}.rst").write_text(text)
    return list(references)


def run_sphinx() -> bool:
    project = (CHECKOUT / "CMakeLists.txt").read_text()
    version = re.findall(r"project\(FuseStep VERSION (\S+)", project)[0]
    options = ["--quiet", "--fail-on-warning", "--conf-dir", HERE, "--doctree-dir", WORK / "trees"]
    options += ["-D", f"release={version}", "-D", f"breathe_projects.headers={WORK / 'xml'}"]
    return bool(build_main([*map(str, options), str(PAGES), str(SITE)]) == 0)


def main() -> int:
    # Leftovers of an earlier build could hide a broken link.
    for folder in SITE, WORK:
        shutil.rmtree(folder, ignore_errors=True)
    PAGES.mkdir(parents=True)

    faults = manual_pages.stage(CHECKOUT, PAGES, write_references())
    faults += source_pages.stage(CHECKOUT, PAGES, manual_pages.find(CHECKOUT))
    is_built = run_sphinx()
    if (home := SITE / "README.html").exists():
        shutil.copy(home, SITE / "index.html")
    if is_built:  # otherwise this would repeat Sphinx's warnings
        faults += site_links.faults(SITE)

    for fault in faults:
        print(fault, file=sys.stderr)
    if faults or not is_built:
        return 1
    print(f"Open {(SITE / 'index.html').as_uri()}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
