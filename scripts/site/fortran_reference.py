# SPDX-License-Identifier: Apache-2.0
"""The reference for Fortran: what `use fusestep` offers, as FORD reads it from the sources."""

import contextlib
import io
import re
import shutil
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ford.fortran_project import Project
from ford.settings import ProjectSettings
from sphinx import addnodes

INTRODUCTION = """.. default-role:: code

Fortran reference
=================

`use fusestep` gives everything here. The kinds, such as `c_double`, come from `iso_c_binding`."""
# The types that a newcomer needs first. The others follow as they are declared.
FIRST_TYPES = ["fusestep_optimizer", "fusestep_group", "fusestep_array"]


def read_signature(_environment: object, text: str, node: Any) -> str:
    """Shows a signature such as `subroutine a%b(c)`, and returns the name to search it by."""
    kind, name, rest = re.findall(r"(\w+ )([\w%]+)(.*)", text)[0]
    node += addnodes.desc_annotation(text=kind)
    node += addnodes.desc_name(text=name)
    node += addnodes.desc_sig_name(text=rest)
    return str(name)


def _read_project(checkout: Path, work: Path) -> Any:
    sources = work / "fortran"
    shutil.copytree(checkout / "src/bindings/fortran", sources)
    # CMake writes the included files, which hold only the functions behind `fusestep_array(x)`.
    arrays = sources / "arrays.f90"
    arrays.write_text(re.sub(r"include 'describer\w+\.inc'", "", arrays.read_text()))
    settings = ProjectSettings(
        src_dir=[sources], preprocess=False, display=["public", "private"], dbg=False
    )
    with contextlib.redirect_stdout(io.StringIO()):  # its progress bars
        project = Project(settings)
        project.correlate()
    return project


def _comment(entity: Any) -> str:
    return "\n".join(line.strip() for line in entity.doc_list)


def _declaration(variable: Any) -> str:
    kind = variable.kind or variable.strlen or (variable.proto and variable.proto[0])
    parts = [variable.vartype + (f"({getattr(kind, 'name', kind)})" if kind else "")]
    parts += [f"intent({variable.intent})"] if variable.intent else []
    parts += ["optional"] if variable.optional else []
    parts += [each for each in variable.attribs if each == "allocatable"]
    default = f" = {variable.initial}" if variable.initial else ""
    return f"{', '.join(parts)} :: {variable.name}{variable.dimension}{default}"


def _code(lines: list[str]) -> str:
    return ".. code-block:: fortran\n\n" + textwrap.indent("\n".join(lines), "   ") if lines else ""


def _entry(signature: str, *paragraphs: str) -> str:
    return f".. fortran:: {signature}\n\n" + textwrap.indent("\n\n".join(paragraphs), "   ")


def _procedure(name: str, forms: list[Any], is_bound: bool = False) -> str:
    """`forms` has one procedure, or all those of a generic name."""
    paragraphs: list[str] = []
    for form in forms:
        arguments = form.args[1:] if is_bound else form.args
        lines = list(map(_declaration, arguments))
        if result := getattr(form, "retvar", None):
            lines.append(f"{_declaration(result)}  ! the result")
        paragraphs += _comment(form), _code(lines)
    names = ", ".join(argument.name for argument in arguments)
    return _entry(f"{forms[0].proctype.lower()} {name}({names})", *paragraphs)


def _procedures_of(bound: Any) -> list[Any]:
    return [each.bindings[0] for each in bound.bindings] if bound.generic else list(bound.bindings)


def _type(derived: Any) -> Iterator[str]:
    components = []
    for variable in derived.variables:
        if variable.permission == "public" and not variable.name.startswith("impl_"):
            components += [f"! {line}" for line in textwrap.wrap(_comment(variable), 76)]
            components.append(_declaration(variable))
    yield f"{derived.name}\n{'~' * len(derived.name)}"
    yield _entry(f"type {derived.name}", _comment(derived), _code(components))

    forms: dict[str, list[Any]] = {}
    for bound in derived.boundprocs:  # a generic name may have several lines
        if bound.permission == "public":
            forms.setdefault(bound.name, []).extend(_procedures_of(bound))
    # FORD shuffles the names on one line of bindings.
    for name in sorted(forms, key=lambda each: (each != "create", each)):
        yield _procedure(f"{derived.name}%{name}", forms[name], is_bound=True)


def _constants(project: Any) -> Iterator[str]:
    """A comment covers the enumerators from its own to the next comment's."""
    enumerations = (each for module in project.modules for each in module.enums)
    comment = ""
    for constant in (each for enumeration in enumerations for each in enumeration.variables):
        if _comment(constant) not in ("", comment):
            yield (comment := _comment(constant))
        yield f"   .. fortran:: enumerator {constant.name} = {constant.initial}"


def page(checkout: Path, work: Path) -> str:
    """Returns the page as reStructuredText."""
    project = _read_project(checkout, work)
    module = next(each for each in project.modules if each.name == "fusestep")
    parts = [INTRODUCTION, _comment(module), "Types\n-----"]
    for name in dict.fromkeys([*FIRST_TYPES, *module.pub_types]):
        parts += _type(module.pub_types[name])
    parts.append("Procedures\n----------")
    for name, procedure in module.pub_procs.items():
        if name not in module.pub_types:  # a type's comment describes its constructor
            parts.append(_procedure(name, [procedure]))
    parts += "Constants\n---------", *_constants(project)
    return "\n\n".join(parts) + "\n"
