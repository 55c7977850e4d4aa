# SPDX-License-Identifier: Apache-2.0
"""Checks that each mistake in a rule's declaration is one short compile error that names it."""

import subprocess
import sys
from pathlib import Path

from header_cost import compile_command

EXAMPLE = Path(__file__).resolve().parent.parent / "examples/ademamix/ademamix.hpp"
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


def main(build: Path) -> int:
    includes, rule = EXAMPLE.read_text().replace("#pragma once", "").split("namespace example {")
    # One file for all, as reading Kokkos takes most of the time.
    source = includes + "".join(
        f"namespace mistake_{k} {{{rule.replace(right, wrong)}"
        f"fusestep::Rule rule_{k} = mistake_{k}::AdEMAMix{{}};\n"
        for k, (right, wrong, _) in enumerate(MISTAKES)
    )
    command = [*compile_command(build, "ademamix/main.cpp"), "-fsyntax-only", "-xc++", "-"]
    log = subprocess.run(command, input=source, text=True, capture_output=True).stderr.splitlines()
    errors = [line for line in log if "error:" in line]
    unreported = [text for _, _, text in MISTAKES if not any(text in error for error in errors)]
    if unreported or len(errors) != len(MISTAKES) or len(log) > MOST_LINES * len(MISTAKES):
        print(*log, f"expected {len(MISTAKES)} short errors; missing: {unreported}", sep="\n")
        return 1
    print(f"rules: {len(MISTAKES)} mistakes give {len(errors)} errors in {len(log)} lines")
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
