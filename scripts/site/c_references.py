# SPDX-License-Identifier: Apache-2.0
"""The references for C++ and C. Doxygen reads the headers, and Breathe shows what it found."""

import re
import shutil
import subprocess
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

CPP_INTRODUCTION = """C++ reference
=============

``#include <fusestep/fusestep.hpp>`` declares everything here except what is in
``rule_declaration.hpp``. All names but the macros are in the namespace ``fusestep``.
"""
C_INTRODUCTION = """C reference
===========

``#include <fusestep/fusestep.h>`` declares everything here. It also defines
:c:macro:`FUSESTEP_VERSION` and the macros for its three numbers.
"""
# The headers that a newcomer needs first. The others follow by name.
FIRST_HEADERS = ["optimizer.hpp", "group.hpp", "rules.hpp", "options.hpp", "report.hpp"]


def _run_doxygen(checkout: Path, work: Path) -> None:
    headers = work / "headers"
    shutil.copytree(checkout / "include/fusestep", headers)
    for name in "config.hpp", "version.h":
        template = (checkout / "src" / f"{name}.in").read_text()
        # The page shows no macro's value, so CMake need not fill them in.
        (headers / name).write_text(
            re.sub(r"@\w+@", "", template.replace("cmakedefine01", "define"))
        )
    # Doxygen loses the comment above a template whose `requires` takes two lines.
    for header in headers.glob("*.hpp"):
        header.write_text(re.sub(r"\n +requires .*\|\|\n.*", "", header.read_text()))
    subprocess.run(["doxygen", Path(__file__).with_name("Doxyfile")], cwd=work, check=True)


def _is_internal(member: ElementTree.Element) -> bool:
    parameters = "".join(text for each in member.findall("param/type") for text in each.itertext())
    return member.findtext("name", "").startswith("impl_") or "detail::" in parameters


def _tidy(file: Path) -> None:
    """Removes the members that serve the library, and names each anonymous enum for Sphinx."""
    tree = ElementTree.parse(file)
    for section in tree.iter("sectiondef"):
        section[:] = [member for member in section if not _is_internal(member)]
    for number, name in enumerate(tree.findall(".//memberdef[@kind='enum']/name")):
        name.text = name.text or f"@enum{number}"
    tree.write(file)


def _directives(files: list[Path]) -> dict[str, list[tuple[int, str]]]:
    """For each header, the line and the directive of each thing that it declares."""
    found = defaultdict(list)

    def add(node: ElementTree.Element, name: str) -> None:
        place = node.findall("location")[0].attrib
        header = Path(place["file"]).name
        found[header].append((int(place["line"]), f".. doxygen{node.attrib['kind']}:: {name}"))

    for file in files:
        for compound in ElementTree.parse(file).iter("compounddef"):
            name = compound.findtext("compoundname", "")
            # A nested type comes with the class that holds it.
            if name.count("::") == 1 or name.startswith("fusestep_"):
                add(compound, name)
            elif compound.attrib["kind"] in ("namespace", "file") and name != "fusestep.h":
                for member in compound.iter("memberdef"):
                    add(member, member.findtext("qualifiedname") or member.findtext("name", ""))
    return found


def _heading(title: str) -> str:
    return f"\n{title}\n{'-' * len(title)}\n"


def _part(header: str, section: str) -> str:
    return f"\n.. doxygenfile:: {header}\n   :sections: {section}\n"


def _in_order(directives: list[tuple[int, str]]) -> str:
    return "".join(f"\n{directive}\n" for _, directive in sorted(directives))


def pages(checkout: Path, work: Path) -> tuple[str, str]:
    """Returns the C++ page and the C page, as reStructuredText."""
    _run_doxygen(checkout, work)
    files = sorted((work / "xml").glob("*.xml"))
    for file in files:
        _tidy(file)

    directives = _directives(files)
    structs = _in_order(directives.pop("fusestep.h"))

    cpp = CPP_INTRODUCTION
    for header in dict.fromkeys([*FIRST_HEADERS, *sorted(directives)]):
        cpp += _heading(header) + _part(header, "detaileddescription")
        cpp += _in_order(directives[header])

    c = C_INTRODUCTION + _part("fusestep.h", "detaileddescription")
    c += _heading("Handles") + _part("fusestep.h", "typedef")
    c += _heading("Functions") + _part("fusestep.h", "func")
    c += _heading("Structs") + structs
    c += _heading("Constants") + _part("fusestep.h", "enum")
    return cpp, c
