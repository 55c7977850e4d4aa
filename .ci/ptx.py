# SPDX-License-Identifier: Apache-2.0
"""A kernel's PTX as a graph of statements, to find its loops and follow values through them."""

import re
from collections.abc import Callable, Iterable

# A tensor's address comes from a table, so nvcc knows no state space for it: `ld.v4.f32`.
TENSOR_LOAD = re.compile(r"ld(\.v\d)?\.[busf]\d+\s")
_REGISTER = re.compile(r"%\w+")
_GUARD = re.compile(r"^@!?%\w+\s+")


def _reachable(starts: Iterable[int], after: Callable[[int], Iterable[int]], stop: int) -> set[int]:
    seen, pending = set(), list(starts)
    while pending:
        if (node := pending.pop()) not in seen and node != stop:
            seen.add(node)
            pending += after(node)
    return seen


class Kernel:
    def __init__(self, text: str) -> None:
        lines = [line.strip() for line in text.splitlines()]
        labels = {line[:-1]: at for at, line in enumerate(lines) if line.endswith(":")}
        self.statements = [_GUARD.sub("", line) for line in lines]
        self._next: list[list[int]] = []
        self._previous: list[list[int]] = [[] for _ in lines]
        for at, statement in enumerate(self.statements):
            jumps = statement.startswith(("bra", "ret"))
            falls_through = (not jumps or statement != lines[at]) and at + 1 < len(lines)
            targets = [labels[name] for name in re.findall(r"\$\w+", statement) if jumps]
            self._next.append(targets + [at + 1] * falls_through)
            for target in self._next[-1]:
                self._previous[target].append(at)

    def loops(self) -> dict[int, set[int]]:
        """The statements of each loop that is marked not to be unrolled, by the loop's label."""
        loops = {}
        for at, statement in enumerate(self.statements):
            if "nounroll" in statement:
                head = max(k for k in range(at) if self.statements[k].endswith(":"))
                outside = _reachable([0], self._next.__getitem__, head)
                ends = set(self._previous[head]) - outside
                loops[head] = _reachable(ends, self._previous.__getitem__, head)
        return loops

    def tensor_loads(self, loop: set[int]) -> list[int]:
        return [at for at in loop if TENSOR_LOAD.match(self.statements[at])]

    def late_loads(self, head: int, loop: set[int]) -> set[int]:
        """The tensor loads that can follow the use of an earlier one's value, in one iteration."""

        def after(at: int) -> list[int]:
            return [target for target in self._next[at] if target in loop]

        loads = self.tensor_loads(loop)
        uses = set()
        for load in loads:
            loaded = set(_REGISTER.findall(self.statements[load].split("[")[0]))
            for at in _reachable(after(load), after, head):
                operands = self.statements[at].partition(",")[2]
                is_copy = re.match(r"mov\.\w+\s+%\w+, %\w+;", self.statements[at])
                if at not in loads and not is_copy and loaded & set(_REGISTER.findall(operands)):
                    uses.add(at)
        return _reachable(uses, after, head) & set(loads)
