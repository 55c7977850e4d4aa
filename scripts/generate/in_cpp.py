# SPDX-License-Identifier: Apache-2.0
"""The table in C++: the public structs, and what the library needs to know of them."""

from collections.abc import Iterator, Sequence

from table import Field, Struct, Table, comment, real

_TYPES = {"int64": "std::int64_t", "uint64": "std::uint64_t", "array": "AnyView"}
_INFINITY = "std::numeric_limits<double>::infinity()"


def _member(field: Field, name: str = "") -> str:
    kind, name = field.cpp or _TYPES.get(field.type, field.type), name or field.name
    if field.constant is not None:
        return f"static constexpr int {name} = {field.constant};\n"
    if field.optional:
        return f"std::optional<{kind}> {name}{{}};\n"
    if field.extents:
        return f"{kind} {name}{''.join(f'[{each}]' for each in field.extents)} = {{}};\n"
    if field.default is None:
        return f"{kind} {name}{{}};\n"
    if isinstance(field.default, str):
        value = field.default if field.cpp else f"{kind}::{field.default}"
    else:
        value = real(field.default, _INFINITY).lower().removesuffix(".0")
    return f"{kind} {name} = {value};\n"


def declarations(table: Table, names: Sequence[str]) -> Iterator[str]:
    for name in names:
        if enum := table.enums.get(name):
            yield f"{comment(enum.doc, '/// ')}enum class {name} : std::uint8_t {{\n"
            yield from (f"{comment(doc, '  /// ')}{key},\n" for key, doc in enum.values.items())
        else:
            struct = table.structs[name]
            yield f"{comment(struct.doc, '/// ')}struct {name} {{\n"
            if struct.rule_name:
                yield f'static constexpr std::string_view rule_name = "{struct.rule_name}";\n'
            for field in struct.fields:
                if "c++" in field.only:
                    yield comment(field.full_doc, "  /// ") + _member(field)
        yield "};\n\n"


def rules(table: Table, _: Sequence[str]) -> Iterator[str]:
    enums = [each.name for each in table.enums.values() if each.of_rule]
    names = [rule.name for rule in table.rules]
    yield from declarations(table, enums + names)
    sizes = ", ".join(f"sizeof({name})" for name in names)
    yield "namespace detail {\n"
    yield f"inline constexpr std::size_t most_settings_bytes = std::max({{{sizes}}});\n}}\n"


def members(table: Table, names: Sequence[str]) -> Iterator[str]:
    """Those members of a struct that need no other library's types."""
    yield from (_member(f) for f in table.structs[names[0]].fields if f.is_in("c++") or f.constant)


def flat_structs(table: Table, _: Sequence[str]) -> Iterator[str]:
    for struct in (each for each in table.structs.values() if each.flat):
        body: list[str] = []
        there: list[str] = []
        back: list[str] = []
        for field in (each for each in struct.fields if each.is_in("c++")):
            given, own = f"options.{field.name}", field.flat or field.name
            if field.flag:
                body += f"bool {field.flag} = false;\n", f"{field.type} {own}{{}};\n"
                there += f"{given}.has_value()", f"{given}.value_or({field.type}{{}})"
                back.append(f"flat.{field.flag} ? std::optional(flat.{own}) : std::nullopt")
            elif field.optional:
                absent = real(field.absent, _INFINITY)
                body.append(f"{field.type} {own} = {absent};\n")
                there.append(f"{given}.value_or({absent})")
                back.append(f"flat.{own} != {absent} ? std::optional(flat.{own}) : std::nullopt")
            else:
                body.append(_member(field, own))
                there.append(given)
                back.append(f"flat.{own}")
        yield f"struct {struct.flat} {{\n{''.join(body)}}};\n\n"
        yield f"inline {struct.flat} flattened(const {struct.name}& options) {{\n"
        yield f"return {{{', '.join(there)}}};\n}}\n\n"
        yield f"inline {struct.name} unflattened(const {struct.flat}& flat) {{\n"
        yield f"return {{{', '.join(back)}}};\n}}\n\n"


def _limits(table: Table, field: Field) -> str:
    if enum := table.enums.get(field.type):
        *first, last = enum.values
        return f'Limits{{0, {len(first)}, "{", ".join(first)} or {last}"}}'
    if isinstance(field.limits, str):
        return f"limits::{field.limits or ('flag' if field.type == 'bool' else 'any')}"
    low, high, text = field.limits
    return f'Limits{{{low}, {high}, "{text}"}}'


def _settings(table: Table, owner: str, struct: Struct, prefix: str = "") -> Iterator[str]:
    for field in (each for each in struct.fields if each.is_in("c++") and each.stored):
        name = prefix + (field.flat or field.name)
        if field.flag:
            yield f"FUSESTEP_SETTING({owner}, {field.flag}, limits::flag)"
        if field.type in table.structs:
            yield from _settings(table, owner, table.structs[field.type], f"{name}.")
        else:
            fixed = ", true" if field.fixed else ""
            yield f"FUSESTEP_SETTING({owner}, {name}, {_limits(table, field)}{fixed})"


def settings(table: Table, _: Sequence[str]) -> Iterator[str]:
    for struct in (each for each in table.structs.values() if each.flat or each.rule_name):
        owner = struct.flat or struct.name
        lists = {"settings": _settings(table, owner, struct)}
        for field in (each for each in struct.fields if each.flag and not each.stored):
            nested = table.structs[field.type]
            lists[f"{field.name}_settings"] = _settings(table, owner, nested, f"{field.name}.")
        yield f"template <>\nstruct Declared<{owner}> : {owner} {{\n"
        for name, rows in lists.items():
            yield f"static constexpr auto {name}() {{ return std::array{{{', '.join(rows)}}}; }}\n"
        yield "};\n\n"


def lists(table: Table, _: Sequence[str]) -> Iterator[str]:
    for struct in table.structs.values():
        if names := [f"F({each.name})" for each in struct.fields if each.is_in("python")]:
            yield f"#define FUSESTEP_FIELDS_OF_{struct.name}(F) {' '.join(names)}\n"
    yield f"#define FUSESTEP_RULES(F) {' '.join(f'F({rule.name})' for rule in table.rules)}\n"


def enumerators(table: Table, names: Sequence[str]) -> Iterator[str]:
    """Without names, those of the rules."""
    for enum in table.enums.values():
        if enum.name in names if names else enum.of_rule:
            values = ", ".join(f'"{value}"' for value in enum.values)
            yield f"constexpr auto names_of({enum.name}) {{ return std::array{{{values}}}; }}\n"
