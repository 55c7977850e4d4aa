# SPDX-License-Identifier: Apache-2.0
"""Keeps each group's `step`, where Apex counts its steps. Here it shows the largest count among the
group's parameters, and setting it sets them all."""

from collections.abc import Sequence
from typing import Any

from ._engine import Engine
from ._groups import SHOWN_KEY, ParamGroup
from ._member import Entries, checked_count


def show(group: ParamGroup, count: Any) -> None:
    # One update, as an interrupt between two would leave what looks like an edit.
    group.update({"step": count, SHOWN_KEY: count})


def show_all(groups: Sequence[ParamGroup], engine: Engine) -> None:
    held = engine.groups
    if not held or not groups:
        return
    are_numbers = held[0].count is None  # only on a CPU, which has no stream to follow
    counts = engine._library._handle.group_counts() if are_numbers else [g.count for g in held]
    for index, count in enumerate(counts):
        if held[index].members:
            show(groups[index], count)


def edits(groups: Sequence[ParamGroup]) -> dict[int, int]:
    """The counts that the caller has assigned, by group."""
    found = {}
    for index, group in enumerate(groups):
        step, shown = group.get("step"), group.get(SHOWN_KEY)
        if step is not shown and step is not None:
            count = checked_count(f"group {index}", step)
            if shown is None or count != shown:
                found[index] = count
    return found


def take_edits(groups: Sequence[ParamGroup], engine: Engine, state: Entries) -> None:
    assigned = {i: count for i, count in edits(groups).items() if engine.groups[i].members}
    if not assigned:
        return
    handle = engine.library._handle
    handle.take_counts()
    # A wrapper that restores the state and then copies the groups' keys changes nothing.
    largest = handle.group_counts()
    changed = {index: count for index, count in assigned.items() if count != largest[index]}
    engine.set_counts(
        state, {member: n for i, n in changed.items() for member in engine.groups[i].members}
    )
    show_all(groups, engine)


def note_edits_in_place(groups: Sequence[ParamGroup], engine: Engine) -> None:
    """Turns an in-place edit of a `step` tensor into an assignment, which `edits` can see."""
    held = {id(group.count): index for index, group in enumerate(engine.groups)}
    largest = engine.library._handle.group_counts()
    for group in groups:
        step = group.get("step")
        index = len(largest) if step is None else held.get(id(step), len(largest))
        if index < len(largest) and int(step) != largest[index]:  # type: ignore[arg-type]
            group.update({"step": int(step), SHOWN_KEY: None})  # type: ignore[arg-type]


def forget_inherited(group: ParamGroup) -> None:
    """Removes the step count that a new group has copied from another group or optimizer."""
    if SHOWN_KEY in group and not edits([group]):
        group.pop("step", None)
    group.pop(SHOWN_KEY, None)
