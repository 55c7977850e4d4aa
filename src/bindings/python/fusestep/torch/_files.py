# SPDX-License-Identifier: Apache-2.0
"""The parameter groups in an HDF5 checkpoint, as JSON."""

import dataclasses
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from .. import Average
from ._engine import EngineGroup
from ._groups import OPTIMIZERS_KEYS, SHOWN_KEY, ParamGroup, average_of
from ._state_dict import PROGRAMS_KEYS

_LEFT_OUT = ("params", "step", SHOWN_KEY, *PROGRAMS_KEYS, *OPTIMIZERS_KEYS)


def _as_tuples(value: object) -> object:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def groups_to_text(groups: Iterable[ParamGroup]) -> str:
    """Returns the groups' settings that JSON can hold, including those that a scheduler added."""

    def as_plain(value: Any) -> object:
        return dataclasses.asdict(value) if isinstance(value, Average) else float(value)

    def is_plain(value: object) -> bool:
        try:
            json.dumps(value, default=as_plain)
        except (RuntimeError, TypeError, ValueError):
            return False
        return True

    settings = [
        {k: v for k, v in group.items() if k not in _LEFT_OUT and is_plain(v)} for group in groups
    ]
    return json.dumps(settings, default=as_plain)


def _counterparts(held: Sequence[EngineGroup], in_file: Mapping[str, str]) -> dict[int, int]:
    """For each group, the file's group that has its tensors, if there is just one."""
    found, unmatched = {}, []
    for index, group in enumerate(held):
        names = {in_file[member.name] for member in group.members if member.name in in_file}
        numbers = {name.removeprefix("group").partition(".")[0] for name in names}
        if not numbers:
            unmatched.append(index)
        elif len(numbers) == 1:
            found[index] = int(numbers.pop())
    taken = set(found.values())
    return found | {index: index for index in unmatched if index not in taken}


def restore_groups(
    groups: Sequence[ParamGroup], held: Sequence[EngineGroup], text: str, in_file: Mapping[str, str]
) -> dict[int, int]:
    """Gives the groups the settings saved in `text`, unless it has another number of groups.
    `in_file` maps each tensor to its group in the file. Returns the file's group for each one."""
    saved = json.loads(text)
    if len(saved) != len(groups):
        return {}
    counterparts = _counterparts(held, in_file)
    changes = [
        (groups[ours], key, value)
        for ours, theirs in counterparts.items()
        for key, value in saved[theirs].items()
        if key not in _LEFT_OUT
    ]
    # A setting that is a tensor is filled in place, since the caller may hold it. But if several
    # settings share one tensor and need different values, each gets a new tensor.
    wanted: defaultdict[int, set[float]] = defaultdict(set)
    restored = {(id(group), key): value for group, key, value in changes}
    for group in groups:
        for key, tensor in group.items():
            if torch.is_tensor(tensor) and tensor.numel() == 1:
                wanted[id(tensor)].add(float(restored.get((id(group), key), tensor.detach())))
    for group, key, value in changes:
        old = group.get(key)
        if torch.is_tensor(old) and len(wanted[id(old)]) == 1:
            old.detach().fill_(value)
        elif torch.is_tensor(old):
            group[key] = torch.full_like(old, value)
        elif key == "average":  # whether there is one is the program's choice
            group[key] = old and (average_of(value) or old)
        else:
            group[key] = _as_tuples(value) if isinstance(old, tuple) else value
    return counterparts
