# SPDX-License-Identifier: Apache-2.0
"""Checks that each mistake in a rule's declaration is one short compile error that names it."""

import subprocess
import sys
from pathlib import Path

from header_cost import compile_command

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
MOST_LINES = 20

# What is changed in the example, and what the compiler must then say.
MISTAKES = [
    ("rule_name", "name", "needs `static constexpr std::string_view rule_name`"),
    ("weight_decay", "decay", "needs the settings `double lr` and `double weight_decay`"),
    ("auto settings()", "auto setting()", "needs `static constexpr auto settings()`"),
    ("double alpha = 5;", "double alpha = 5, unlisted = 0;", "must list each data member once"),
    ("alpha", "average", "no setting may be called"),
    ("StateArray state[]", "StateArray states[]", "needs `static constexpr StateArray state[]`"),
    ('"slow_moment"}', '"slow_moment"}, {}, {}, {}, {}, {}, {}', "at most 8 state arrays"),
    ("slow_moment", "first_moment", "each state array needs a name of its own"),
    ("Step", "Update", "needs `template <class Real> struct Step`"),
    ("(&moments)[3]", "(&moments)[2]", "where N is the number of state arrays"),
]
MISTAKES_IN_PASSES = [
    ("int form(", "int shape(", "needs `int form(const TensorShape&) const`"),
    (", Move<Unfactored>>", ">", "the last pass"),
    ("AddUpSquares, AverageRows", "AverageRows, AddUpSquares", "needs an earlier pass"),
    ("Line& column)", "Line& column, int)", "a pass needs"),
]


def is_reported(build: Path, name: str, mistakes: list[tuple[str, str, str]]) -> bool:
    header = (EXAMPLES / name.lower() / f"{name.lower()}.hpp").read_text()
    includes, rule = header.replace("#pragma once", "").split("namespace example {")
    # One file for all, as reading Kokkos takes most of the time.
    source = includes + "".join(
        f"namespace mistake_{k} {{{rule.replace(right, wrong)}"
        f"fusestep::Rule rule_{k} = mistake_{k}::{name}{{}};\n"
        for k, (right, wrong, _) in enumerate(mistakes)
    )
    command = [*compile_command(build, "ademamix/main.cpp"), "-fsyntax-only", "-xc++", "-"]
    log = subprocess.run(command, input=source, text=True, capture_output=True).stderr.splitlines()
    errors = [line for line in log if "error:" in line]
    unreported = [text for _, _, text in mistakes if not any(text in error for error in errors)]
    if unreported or len(errors) != len(mistakes) or len(log) > MOST_LINES * len(mistakes):
        print(*log, f"expected {len(mistakes)} short errors; missing: {unreported}", sep="\n")
        return False
    print(f"rules: {len(mistakes)} mistakes give {len(errors)} errors in {len(log)} lines")
    return True


if __name__ == "__main__":
    examples = {"AdEMAMix": MISTAKES, "Adafactor": MISTAKES_IN_PASSES}
    sys.exit(not all(is_reported(Path(sys.argv[1]), *each) for each in examples.items()))
