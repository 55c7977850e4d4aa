# SPDX-License-Identifier: Apache-2.0
"""The table in Python, which spells an enumerator as its name."""

from collections.abc import Iterator, Sequence

from table import Field, Table, comment, real

_TYPES = {"double": "float", "int64": "int", "uint64": "int", "array": "Array"}


def _docstring(text: str) -> str:
    return f'    """{comment(text, "    ", 94).strip()}"""\n' if text else ""


def _annotated(table: Table, field: Field, is_keyword: bool = False) -> str:
    kind = _TYPES.get(field.type, field.type)
    is_struct = field.type in table.structs
    if field.constant is not None:
        return f"{field.name}: ClassVar[int] = {field.constant}"
    if field.optional or field.type == "array" or (is_struct and is_keyword):
        return f"{field.name}: {kind} | None = None"
    if is_struct:
        return f"{field.name}: {kind} = field(default_factory={kind})"
    if field.extents:
        return f"{field.name}: Sequence[tuple[{', '.join([kind] * field.extents[1])}]] = ()"
    value = real(field.default, "math.inf") if field.type == "double" else repr(field.default)
    return f"{field.name}: {kind} = {value}"


def members(table: Table, names: Sequence[str]) -> Iterator[str]:
    for field in table.structs[names[0]].fields:
        if field.is_in("python") or field.constant is not None:
            yield f"    {_annotated(table, field)}\n{_docstring(field.full_doc)}"


def keywords(table: Table, names: Sequence[str]) -> Iterator[str]:
    for field in table.structs[names[0]].fields:
        if field.is_in("python"):
            yield f"        {_annotated(table, field, True)},\n"


def declarations(table: Table, names: Sequence[str]) -> Iterator[str]:
    for name in names:
        if enum := table.enums.get(name):
            yield f"{name}: TypeAlias = Literal[{', '.join(map(repr, enum.values))}]\n"
            continue
        struct = table.structs[name]
        yield "@dataclass(frozen=True, kw_only=True)\n"
        yield f"class {name}{'(Rule)' if struct.rule_name else ''}:\n{_docstring(struct.doc)}"
        yield f"    rule_name = {struct.rule_name!r}\n" if struct.rule_name else ""
        yield from members(table, [name])


def rules(table: Table, _: Sequence[str]) -> Iterator[str]:
    names = [rule.name for rule in table.rules]
    yield from declarations(table, [key for key, enum in table.enums.items() if enum.of_rule])
    yield from declarations(table, names)
    yield f"__all__ = {sorted(names)}\n"
