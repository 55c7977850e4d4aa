# SPDX-License-Identifier: Apache-2.0
"""PyTorch's forms of an optimizer's state, which the library holds in its own."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .. import Error
from . import _tensors
from ._engine import MASTER_KEY, Engine

ParamGroup: TypeAlias = dict[str, Any]
Entry: TypeAlias = dict[str, Any]

_ARRAY_KEYS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", MASTER_KEY)
_KEYS = ("step", *_ARRAY_KEYS)


class LentState:
    """`optimizer.state`: a copy made when it is asked for, whose edits the next step takes up."""

    def __init__(self, entries: Mapping[Tensor, Entry]) -> None:
        self.entries: defaultdict[Tensor, Entry] = defaultdict(dict, entries)
        self._as_lent: dict[Tensor, list[tuple[str, Any, int]]] | None = None
        self._steps: int | None = None

    def is_stale(self, engine: Engine) -> bool:
        """The replay of a graph steps without a call to the optimizer."""
        return engine.was_captured and self._steps not in (None, engine.library.report().steps)

    def fill_from(self, engine: Engine) -> None:
        self._steps = engine.library.report().steps
        for member in engine.members:
            if entry := engine.read_state(member):
                self.entries[member.param].update(entry)
        self._as_lent = {param: self._marks(entry) for param, entry in self.entries.items()}

    @staticmethod
    def _marks(entry: Entry) -> list[tuple[str, Any, int]]:
        return [
            (key, entry[key], getattr(entry[key], "_version", 0)) for key in _KEYS if key in entry
        ]

    def _is_edited(self, param: Tensor) -> bool:
        if self._as_lent is None:
            return True
        before, now = self._as_lent.get(param, []), self._marks(self.entries.get(param, {}))
        return [(k, id(v), n) for k, v, n in before] != [(k, id(v), n) for k, v, n in now]

    def has_edits(self, engine: Engine) -> bool:
        return any(self._is_edited(member.param) for member in engine.members)

    def give_back(self, engine: Engine) -> dict[Tensor, Entry]:
        """Writes the edited entries. Returns what the engine does not hold: others' own keys, and
        the state of parameters that have left the groups."""
        edited = [member for member in engine.members if self._is_edited(member.param)]
        if edited and self.is_stale(engine):
            self.fill_from(engine)
            raise Error(
                "optimizer.state was edited, and a graph was replayed before a call to step() had "
                "taken the edit up; the edit is dropped, since it would undo those replays"
            )
        for member in edited:
            check_entry(f'tensor "{member.name}"', member.param, self.entries[member.param], ())
        for member in edited:
            engine.write_state(member, self.entries[member.param])
        held = {member.param for member in engine.members}
        return {
            param: notes
            for param, entry in self.entries.items()
            if (notes := {k: v for k, v in entry.items() if k not in _KEYS or param not in held})
        }


def check_entry(name: str, param: Tensor, entry: Entry, required: Collection[str]) -> None:
    if missing := [key for key in required if key not in entry]:
        raise ValueError(f"the state of {name} lacks {missing}; is it another optimizer's?")
    if not 0 <= float(entry.get("step", 0)) <= 2**62:
        raise ValueError(f"the state of {name} has step {entry['step']}, expected a count")
    expected = _tensors.local(param).shape
    for key in _ARRAY_KEYS:
        if key not in entry:
            continue
        array = _tensors.local(entry[key])
        if not (torch.is_tensor(array) and array.is_floating_point() and array.shape == expected):
            found = f"{array.dtype} {tuple(array.shape)}" if torch.is_tensor(array) else type(array)
            raise ValueError(
                f"the state of {name} has {key} of {found}, expected floating-point numbers of "
                f"shape {tuple(expected)}"
            )


@dataclass
class Sealed:
    """An entry on its way through `load_state_dict`, which would round it to the weight's type."""

    entry: Entry


def sealed_entry(
    index: object, param: Tensor, entry: Entry, group_step: object, required: Collection[str]
) -> Sealed:
    """A checked copy. Apex counts steps for the group, not for each parameter."""
    copy = {key: value.clone() if torch.is_tensor(value) else value for key, value in entry.items()}
    copy.setdefault("step", group_step)
    check_entry(f"parameter {index}", param, copy, required)
    return Sealed(copy)


def groups_to_text(groups: Iterable[ParamGroup]) -> str:
    """The groups' plain settings, a scheduler's among them, as JSON."""

    def as_number(value: Any) -> float:
        return float(value)

    def is_plain(value: object) -> bool:
        try:
            json.dumps(value, default=as_number)
        except (RuntimeError, TypeError, ValueError):
            return False
        return True

    settings = [
        {k: v for k, v in group.items() if k not in ("params", "param_names") and is_plain(v)}
        for group in groups
    ]
    return json.dumps(settings, default=as_number)


def restore_groups(groups: Sequence[ParamGroup], text: str) -> None:
    """With another number of groups, which is which cannot be told, and all stay as they are."""
    saved = json.loads(text)
    if len(saved) != len(groups):
        return
    for group, settings in zip(groups, saved, strict=True):
        for key, value in settings.items():
            if torch.is_tensor(group.get(key)):
                group[key].detach().fill_(value)
            else:
                group[key] = tuple(value) if isinstance(group.get(key), tuple) else value
