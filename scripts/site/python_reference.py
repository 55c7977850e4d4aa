# SPDX-License-Identifier: Apache-2.0
"""The reference for Python. Griffe reads the package without importing it, so without a build."""

import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

INTRODUCTION = """.. default-role:: py:obj

Python reference
================

In the signatures, ``Array`` is a NumPy array or another DLPack tensor. ``MpiCommunicator`` is
mpi4py's, and ``ProcessGroup`` is that of ``torch.distributed``. ``SavingOptimizer`` is any
optimizer of `fusestep.torch`."""


def _spelling(expression: Any, package: Any) -> str:
    """Spells out the package's type aliases and constants, since users cannot import them."""
    if not isinstance(expression, griffe.Expr):
        return str(expression)
    if not isinstance(expression, griffe.ExprName | griffe.ExprAttribute):
        return "".join(_spelling(part, package) for part in expression.iterate(flat=False))
    module, _, name = expression.canonical_path.partition(".")
    if module != "fusestep" or not package[name].is_attribute:
        return str(expression)
    value = package[name].value
    # An alias may be quoted.
    return value.strip("'") if isinstance(value, str) else _spelling(value, package)


def _parameters(function: Any, package: Any) -> str:
    parts: list[str] = []
    for parameter in function.parameters:
        if parameter.name == "self" or parameter.name.startswith("_"):
            continue
        kind = parameter.kind.name
        if kind == "keyword_only" and not any(part.startswith("*") for part in parts):
            parts.append("*")
        text = {"var_positional": "*", "var_keyword": "**"}.get(kind, "") + parameter.name
        text += f": {_spelling(parameter.annotation, package)}"
        if parameter.default is not None and not kind.startswith("var_"):
            text += f" = {_spelling(parameter.default, package)}"
        parts.append(text)
    return f"({', '.join(parts)})"


def _entry(directive: str, entity: Any, *options: str) -> str:
    docstring = entity.docstring.value if entity.docstring else ""
    return f".. py:{directive}\n" + textwrap.indent("\n".join([*options, "", docstring]), "   ")


def _function(kind: str, function: Any, package: Any) -> str:
    signature = f"{_parameters(function, package)} -> {_spelling(function.returns, package)}"
    return _entry(f"{kind}:: {function.name}{signature}", function)


def _members(owner: Any, package: Any) -> Iterator[str]:
    """Its own public members, and those that it inherits from the package's private classes."""
    for name, member in (owner.members | owner.inherited_members).items():
        if name.startswith("_"):
            continue
        if member.is_function:
            yield _function("method", member, package)
        elif member.docstring or ("dataclass" in owner.labels and _is_field(name, owner)):
            annotation = _spelling(member.annotation, package)
            yield _entry(f"attribute:: {name}", member, f":type: {annotation}")


def _is_field(name: str, owner: Any) -> bool:
    return name in owner["__init__"].parameters


def _module(module: Any, package: Any) -> Iterator[str]:
    yield f"{module.path}\n{'-' * len(module.path)}"
    yield f".. py:module:: {module.path}\n\n{module.docstring.value}"
    for name in sorted(module.exports):
        entity = module[name].final_target if module[name].is_alias else module[name]
        if entity.is_function:
            yield _function("function", entity, package)
            continue
        constructor = entity.all_members.get("__init__")
        parameters = _parameters(constructor, package) if constructor else ""
        yield _entry(f"class:: {name}{parameters}", entity)
        yield from (textwrap.indent(member, "   ") for member in _members(entity, package))


def page(checkout: Path) -> str:
    """Returns the page as reStructuredText."""
    package = griffe.load(
        "fusestep",
        search_paths=[checkout / "src/bindings/python"],
        allow_inspection=False,
        resolve_aliases=True,
    )
    parts = [INTRODUCTION]
    for module in package, package["torch"]:
        parts += _module(module, package)
    return "\n\n".join(parts) + "\n"
