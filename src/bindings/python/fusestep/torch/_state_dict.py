# SPDX-License-Identifier: Apache-2.0
"""`state_dict` and `load_state_dict`: between live entries and copies in PyTorch's form."""

import dataclasses
import gc
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import _tensors
from ._groups import SHOWN_KEY, ParamGroup, average_of
from ._member import Entries, Entry, check_entry, checked_count, count_tensor, state_type

PROGRAMS_KEYS = ("param_names", "decoupled_weight_decay", "adam_w_mode")
"""The keys of a group that saved state never changes."""


def _copy(value: Any) -> Any:
    if not torch.is_tensor(value):
        return value
    with torch.inference_mode(False):  # an inference tensor would not count its edits
        return value.detach().clone()


def saved_entry(entry: Entry, exact_count: int | None) -> Entry:
    """Copies an entry. `exact_count` is the library's count, which a float32 may show rounded."""
    saved = {key: _copy(value) for key, value in entry.items()}
    if torch.is_tensor(step := entry.get("step")) and step.numel() == 1:
        is_rounded = exact_count is not None and bool(step == torch.full_like(step, exact_count))
        saved["step"] = count_tensor(exact_count if is_rounded else step.item())  # type: ignore[arg-type]
    return saved


def largest_count(entries: Iterable[Entry]) -> int:
    return max((int(entry.get("step") or 0) for entry in entries), default=0)


def complete_group(group: ParamGroup, entries: Iterable[Entry], steps: int) -> None:
    """Adds Apex's `step` to a saved group. Add no further keys: `torch.distributed.checkpoint`
    would then refuse the files of earlier releases, which lack them."""
    group.update({key: _copy(value) for key, value in group.items()})
    group["step"], group[SHOWN_KEY] = largest_count(entries), steps
    if (average := average_of(group.get("average"))) is not None:
        group["average"] = dataclasses.asdict(average)


class Snapshot:
    """Watches the entries of the latest `state_dict` for edits. PyTorch's `state_dict` holds the
    live tensors, so some programs fill it in place. Edits therefore count until the next step."""

    def __init__(self, entries: Mapping[Tensor, Entry], state: Entries) -> None:
        self._entries, self._state = entries, state
        self._marks = {param: self._marks_of(entry) for param, entry in entries.items()}
        self._live_marks = {param: self._marks_of(state[param]) for param in entries}

    @staticmethod
    def _marks_of(entry: Entry) -> dict[str, tuple[Any, int]]:
        return {
            key: (value, getattr(_tensors.local(value), "_version", 0))
            for key, value in entry.items()
        }

    @classmethod
    def _changed_keys(cls, before: dict[str, tuple[Any, int]], entry: Entry) -> list[str]:
        now, absent = cls._marks_of(entry), (None, 0)
        pairs = ((key, before.get(key, absent), now.get(key, absent)) for key in before | now)
        return [key for key, old, new in pairs if old[0] is not new[0] or old[1] != new[1]]

    def edits(self) -> list[tuple[Tensor, str, Any]]:
        """Lists the edits, with None for a removed key. An edit of the live state wins."""
        found = []
        for param, entry in self._entries.items():
            if keys := self._changed_keys(self._marks[param], entry):
                live = self._changed_keys(self._live_marks[param], self._state.get(param, {}))
                found += [(param, key, entry.get(key)) for key in keys if key not in live]
        if not found:
            return []
        # A PyTorch optimizer that loads the snapshot updates it in place. Ignore those changes.
        tensors = (value for *_, value in found if torch.is_tensor(value))
        holders = [each for each in gc.get_referrers(*tensors) if isinstance(each, dict)]
        given_away = {
            id(value)
            for state in gc.get_referrers(*holders)
            if isinstance(state, defaultdict) and state is not self._state
            for param, entry in state.items()
            if torch.is_tensor(param) and isinstance(entry, dict)
            for value in entry.values()
        }
        return [edit for edit in found if edit[2] is None or id(edit[2]) not in given_away]


def apply_edits(state: Entries, edits: Iterable[tuple[Tensor, str, Any]]) -> None:
    for param, key, value in edits:
        entry = state.setdefault(param, {})
        old, new = _tensors.local(entry.get(key)), _tensors.local(value)
        if value is None:
            entry.pop(key, None)
        elif (
            torch.is_tensor(old)
            and torch.is_tensor(new)
            and old.shape == new.shape
            and (key != "step" or new < 2**24)
        ):
            old.data.copy_(new)
        else:
            entry[key] = _copy(value)


@dataclass
class Sealed:
    """Hides an entry from `load_state_dict`, which would round it to the weight's type."""

    entry: Entry


def sealed_entry(
    name: str, param: Tensor, entry: Entry, keys: Collection[str], required: Collection[str]
) -> Sealed:
    """A checked copy, on the parameter's device."""
    check_entry(name, param, entry, keys, required)
    copy = {key: _copy(value) for key, value in entry.items()}
    device = param.device if _tensors.is_served(param.device) else None
    with torch.inference_mode(False):
        for key in keys:
            if copy.get(key) is not None:
                copy[key] = copy[key].to(device, state_type(copy[key].dtype))
    copy["step"] = count_tensor(checked_count(f"the state of {name}", entry["step"]))
    return Sealed(copy)


def count_set_by_group(saved: ParamGroup, entries: Collection[Entry]) -> int | None:
    """Returns the group's step count if it should replace the counts in its entries.

    A partial load of an Apex file sets only the group's `step`, so there the group is right.
    PyTorch's optimizers advance only the entries' counts, so after them the entries are right.
    """
    if saved.get("step") is None or saved.get(SHOWN_KEY) is None:
        return None
    count, largest = checked_count("a group", saved["step"]), largest_count(entries)
    has_been_in_pytorch = "differentiable" in saved
    is_newer = count > largest or (count < largest and not has_been_in_pytorch)
    # A group that was added late has counted less than the optimizer, and never more.
    are_as_written = largest == saved[SHOWN_KEY] or largest < saved[SHOWN_KEY] < count
    return count if is_newer and are_as_written else None
