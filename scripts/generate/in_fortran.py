# SPDX-License-Identifier: Apache-2.0
"""The table in Fortran, and the interfaces of the functions of fusestep.h."""

import re
from collections.abc import Iterator, Sequence

from table import CHECKOUT, Field, Table, comment, real

_TYPES = {
    "double": "real(c_double)",
    "bool": "logical(c_bool)",
    "int": "integer(c_int)",
    "int64": "integer(c_int64_t)",
    "uint64": "integer(c_int64_t)",
    "address": "integer(c_intptr_t)",
    "array": "type(c_ptr)",
}


def _value(table: Table, field: Field) -> str:
    if enum := table.enums.get(field.type):
        return enum.constant(field.default)
    if field.type == "double":
        text = real(field.default, "infinity")
        return text.replace("e", "d") if re.search("[a-z]", text) else f"{text}d0"
    if field.type == "bool":
        return f".{field.default}.".lower()
    return "c_null_ptr" if field.type == "array" else str(field.default)


def declarations(table: Table, _: Sequence[str]) -> Iterator[str]:
    yield "  enum, bind(c)\n"
    for enum in table.enums.values():
        yield comment(enum.doc, "    !> ")
        for number, value in enumerate(enum.values):
            yield f"    enumerator :: {enum.constant(value)} = {number}\n"
    for field in table.constants():
        yield comment(field.doc, "    !> ")
        yield f"    enumerator :: fusestep_{field.name} = {field.constant}\n"
    yield "  end enum\n\n"
    for struct in table.c_structs:
        yield f"{comment(struct.doc, '  !> ')}  type, bind(c) :: fusestep_{struct.c}\n"
        yield f"    integer(c_int64_t), private :: impl_kind = {table.kind_of(struct)}\n"
        for field in table.c_fields(struct):
            is_argument = field.argument or field.type == "array"
            name = f"impl_{field.name}" if is_argument else field.name
            if field.extents:
                name += f"({', '.join(map(str, reversed(field.extents)))})"
            kind = _TYPES["int" if field.type in table.enums else field.type]
            yield "" if is_argument else comment(field.full_doc, "    !> ")
            yield f"    {kind} :: {name} = {_value(table, field)}\n"
        yield "  end type\n\n"


def rule_bindings(table: Table, _: Sequence[str]) -> Iterator[str]:
    for rule in table.rules:
        yield f"    procedure, private :: get_{rule.c}\n    generic :: get_rule => get_{rule.c}\n"


def rule_getters(table: Table, _: Sequence[str]) -> Iterator[str]:
    for rule in table.rules:
        yield f"""  !> Gives the settings of a group whose rule is `fusestep_{rule.c}`.
  subroutine get_{rule.c}(self, group, rule, stat)
    class(fusestep_optimizer), intent(in) :: self
    character(*), intent(in) :: group
    type(fusestep_{rule.c}), intent(out) :: rule
    integer, intent(out), optional :: stat
    rule = transfer(words_of_rule(self, group, rule, stat), rule)
  end subroutine

"""


_PROTOTYPE = re.compile(r"^(fusestep_status|void|const char\*) fusestep_(\w+)\(([^)]*)\);", re.M)
_RESULTS = {"fusestep_status": "integer(c_int) function", "const char*": "type(c_ptr) function"}
_NUMBERS = {"int64_t": _TYPES["int64"], "size_t": "integer(c_size_t)"} | _TYPES
# Fortran 2008 cannot leave out an argument of a C function, so these are passed as addresses.
_MAY_BE_NULL = ("apply.gradient_norm", "set_hint.value", "set_piece.offsets")


def _dummy(function: str, kind: str, name: str) -> str:
    pointee = kind.removeprefix("const ").removesuffix("*")
    if kind in _NUMBERS:
        return f"{_NUMBERS[kind]}, value :: {name}"
    if f"{function}.{name}" not in _MAY_BE_NULL:
        if kind == "const char*":
            return f"character(kind=c_char), intent(in) :: {name}(*)"
        if pointee in _NUMBERS:
            return f"{_NUMBERS[pointee]} :: {name}{'(*)' if kind.startswith('const') else ''}"
        if kind.endswith("**"):
            return f"type(c_ptr) :: {name}"
        if kind.endswith("* const*") and "char" not in kind:
            return f"type(c_ptr), intent(in) :: {name}(*)"
    return f"type(c_ptr), value :: {name}"


def interfaces(_table: Table, left_out: Sequence[str]) -> Iterator[str]:
    header = (CHECKOUT / "include/fusestep/fusestep.h").read_text()
    for result, name, text in _PROTOTYPE.findall(header):
        if name in left_out:
            continue
        arguments = re.findall(r"\s*([^,]+) (\w+)(?:,|$)", text)
        start = _RESULTS.get(result, "subroutine")
        yield f"    {start} c_{name}({', '.join(each for _, each in arguments)}) &\n"
        yield f"      bind(c, name='fusestep_{name}')\n      import\n"
        yield from (f"      {_dummy(name, *argument)}\n" for argument in arguments)
        yield f"    end {start.split()[-1]}\n"
