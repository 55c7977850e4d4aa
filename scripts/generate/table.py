# SPDX-License-Identifier: Apache-2.0
"""The tables of options and settings, read from src/settings/table.toml and from the rules."""

import re
import textwrap
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

CHECKOUT = Path(__file__).resolve().parents[2]
_RULE_TABLE = re.compile(r"^/\* table\n(.*?)^\*/", re.MULTILINE | re.DOTALL)
_TYPE_OF_DEFAULT = {bool: "bool", int: "int64", float: "double"}


@dataclass(frozen=True)
class Field:
    """src/settings/table.toml says what each key means."""

    name: str
    type: str = ""
    default: Any = None
    doc: str = ""
    limits: str | Sequence[str] = ""
    fixed: bool = False
    extents: Sequence[int] = ()
    optional: bool = False
    only: Sequence[str] = ("c++", "c", "python")
    cpp: str = ""
    constant: int | None = None
    argument: bool = False
    flat: str = ""
    flag: str = ""
    absent: float = 0.0
    stored: bool = True

    def is_in(self, language: str) -> bool:
        return language in self.only and self.constant is None and not self.cpp

    @property
    def full_doc(self) -> str:
        return (
            f"{self.doc} It cannot change in a live optimizer.".strip() if self.fixed else self.doc
        )


@dataclass(frozen=True)
class Struct:
    name: str
    doc: str
    fields: Sequence[Field]
    c: str = ""
    rule_name: str = ""
    flat: str = ""
    needs: str = ""
    parts: Sequence[str] = ()


@dataclass(frozen=True)
class Enum:
    name: str
    doc: str
    values: dict[str, str]
    c: str = ""
    of_rule: bool = False

    def constant(self, value: str) -> str:
        return f"fusestep_{self.c or self.name.lower()}_{value}"


class Table:
    def __init__(self) -> None:
        self.enums: dict[str, Enum] = {}
        self.structs: dict[str, Struct] = {}
        self._add(tomllib.loads((CHECKOUT / "src/settings/table.toml").read_text()), False)
        for file in sorted(CHECKOUT.glob("src/rules/*.hpp")):
            for text in _RULE_TABLE.findall(file.read_text()):
                self._add(tomllib.loads(text), True)

    def _add(self, table: dict[str, Any], of_rule: bool) -> None:
        for name, keys in table.get("enum", {}).items():
            self.enums[name] = Enum(name, **keys, of_rule=of_rule)
        for name, keys in table["struct"].items():
            fields = [
                Field(**{"name": key, "type": _TYPE_OF_DEFAULT.get(type(row.get("default")))} | row)
                for key, row in keys["fields"].items()
            ]
            self.structs[name] = Struct(
                name, **{"c": keys.get("rule_name", "")} | keys | {"fields": fields}
            )

    @property
    def rules(self) -> list[Struct]:
        return [each for each in self.structs.values() if each.rule_name]

    @property
    def c_structs(self) -> list[Struct]:
        return [each for each in self.structs.values() if each.c]

    def kind_of(self, struct: Struct) -> int:
        """The tag of a C struct. It is never 0, so that a struct of zeros is refused."""
        return 1 + self.c_structs.index(struct)

    def constants(self) -> Iterator[Field]:
        fields = (field for struct in self.structs.values() for field in struct.fields)
        return (field for field in fields if field.constant is not None)

    def c_fields(self, struct: Struct, prefix: str = "") -> Iterator[Field]:
        """The members of a struct in C and Fortran, which have neither nesting nor optionals."""
        for field in struct.fields:
            if not field.is_in("c"):
                continue
            field = replace(field, name=prefix + field.name)
            if field.type in self.structs:
                if field.optional:
                    yield replace(field, type="bool", default=False)
                yield from self.c_fields(self.structs[field.type], f"{field.name}_")
            elif field.optional and field.type == "bool":
                doc = f"{field.doc} Give 1 for yes, 0 for no, or -1 for that default."
                yield replace(field, type="int64", default=-1, doc=doc)
            elif field.optional:
                yield replace(field, default=0.0, doc=f"{field.doc} 0 turns that off.")
            else:
                yield field
        for part in struct.parts:
            yield from self.c_fields(self.structs[part])


def comment(text: str, prefix: str, width: int = 100) -> str:
    """The text in lines that start with `prefix`."""
    paragraphs = (
        textwrap.fill(each, width, initial_indent=prefix, subsequent_indent=prefix) + "\n"
        for each in text.split("\n\n")
    )
    return f"{prefix.rstrip()}\n".join(paragraphs) if text else ""


def real(value: float, infinity: str) -> str:
    """The shortest spelling that keeps the value."""
    return re.sub(r"e-0", "e-", repr(value)).replace("inf", infinity)
