# SPDX-License-Identifier: Apache-2.0
"""The table in C: the structs of fusestep.h, their defaults, and their twins in C++."""

from collections.abc import Iterator, Sequence

from table import Field, Struct, Table, comment, real

_TYPES = {
    "int64": "int64_t",
    "uint64": "int64_t",
    "address": "intptr_t",
    "array": "const fusestep_array*",
}


def _comment(text: str, indent: str = "") -> str:
    lines = comment(text, f"{indent} * ", 96).replace(" * ", "/** ", 1)
    return f"{lines.rstrip()} */\n" if text else ""


def declarations(table: Table, _: Sequence[str]) -> Iterator[str]:
    for enum in table.enums.values():
        values = (
            _comment(doc, "  ") + enum.constant(key).upper() for key, doc in enum.values.items()
        )
        yield _comment(enum.doc) + "enum {\n" + ",\n".join(values) + "\n};\n\n"
    for field in table.constants():
        yield _comment(field.doc)
        yield f"enum {{ FUSESTEP_{field.name.upper()} = {field.constant} }};\n\n"
    for struct in table.c_structs:
        name = f"fusestep_{struct.c}"
        yield f"{_comment(struct.doc)}typedef struct {name} {{\nint64_t impl_kind;\n"
        for field in table.c_fields(struct):
            kind = "int" if field.type in table.enums else _TYPES.get(field.type, field.type)
            extents = "".join(f"[{each}]" for each in field.extents)
            yield f"{_comment(field.full_doc, '  ')}{kind} {field.name}{extents};\n"
        yield f"}} {name};\n/** Returns the defaults. */\n"
        yield f"{name} fusestep_default_{struct.c}(void);\n\n"


def _value(table: Table, field: Field) -> str:
    if enum := table.enums.get(field.type):
        return enum.constant(field.default).upper()
    return real(field.default, "HUGE_VAL").replace("True", "true")


def defaults(table: Table, _: Sequence[str]) -> Iterator[str]:
    for struct in table.c_structs:
        name = f"fusestep_{struct.c}"
        yield f"{name} fusestep_default_{struct.c}() {{\n{name} c{{}};\n"
        yield f"c.impl_kind = {table.kind_of(struct)};\n"
        for field in table.c_fields(struct):
            if field.default:
                yield f"c.{field.name} = {_value(table, field)};\n"
        yield "return c;\n}\n\n"


def _pairs(table: Table, struct: Struct, prefix: str = "", path: str = "cpp.") -> Iterator[str]:
    for field in struct.fields:
        if not (field.is_in("c") and field.is_in("c++")) or field.type == "array":
            continue
        name, twin = prefix + field.name, path + field.name
        if field.type not in table.structs:
            yield f'pair("{name}", c.{name}, {twin});\n'
        elif field.optional:
            yield f"if (pair.has(c.{name}, {twin})) {{\n"
            yield from _pairs(table, table.structs[field.type], f"{name}_", f"{twin}->")
            yield "}\n"
        else:
            yield from _pairs(table, table.structs[field.type], f"{name}_", f"{twin}.")


def twins(table: Table, _: Sequence[str]) -> Iterator[str]:
    for struct in table.c_structs:
        name = f"fusestep_{struct.c}"
        yield f"#if FUSESTEP_HAS_{struct.needs}\n" if struct.needs else ""
        yield "template <>\n"
        yield f"inline constexpr auto defaults_of<{name}> = &fusestep_default_{struct.c};\n"
        for part in struct.parts or [struct.name]:
            yield f"void pair_fields({name}& c, {part}& cpp, const auto& pair) {{\n"
            yield from _pairs(table, table.structs[part])
            yield "}\n"
        yield "#endif\n\n" if struct.needs else "\n"
    rules = " ".join(f"F({rule.name}, fusestep_{rule.c})" for rule in table.rules)
    yield f"#define FUSESTEP_C_RULES(F) {rules}\n"
