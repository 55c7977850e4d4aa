# SPDX-License-Identifier: Apache-2.0
"""The part of `optimizer.state` that the library holds in a form of its own: narrow moments,
remainders and shards.

Reading `optimizer.state` puts copies into the entries. The next call writes back those whose
contents have changed. It then frees the copies, except those that the caller can still reach,
which are read again after each step.
"""

import ctypes
import hashlib
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from .. import Error, Optimizer
from . import _tensors
from ._member import (
    MASTER_KEY,
    WEIGHT_LIKE_KEYS,
    Entries,
    Entry,
    Member,
    checked_count,
    count_tensor,
)

_UNKNOWN = object()
"""A digest that differs from any other."""
_EDITED, _NOT_EDITED = 1, 2


class Holder(Protocol):
    state: Entries


def _digest(value: Any) -> object:
    """Hashes a tensor's contents, as its version counter misses edits through `.data` or NumPy."""
    if not torch.is_tensor(value):
        return value
    host = _tensors.local(value).detach().cpu().resolve_conj().resolve_neg().contiguous()
    memory = (ctypes.c_char * host.nbytes).from_address(host.data_ptr())
    return host.dtype, host.shape, hashlib.sha256(memory).digest()


def _keys_of(member: Member) -> list[str]:
    return ["step", *member.copied] if member.is_cut else list(member.copied)


# `sys.getrefcount` counts its own argument, so it gives 2 if only a container holds the object.


def _is_tensor_kept(entry: Entry, key: str) -> bool:
    if not torch.is_tensor(entry.get(key)):
        return False
    if sys.getrefcount(entry[key]) > 2:
        return True
    if _tensors.is_dtensor(entry[key]) and sys.getrefcount(entry[key]._local_tensor) > 2:
        return True
    return _shares_memory(_tensors.local(entry[key]))


@torch.inference_mode(False)
def _shares_memory(array: Tensor) -> bool:
    """Whether it has a view or an alias. If so, its old memory survives when it moves to a copy."""
    if not _tensors.can_take_memory(array):
        return True
    memory = weakref.ref(array.untyped_storage())
    place = array.storage_offset(), array.shape, array.stride()
    array.data = array.clone()
    if (storage := memory()) is not None:
        array.data = array.new_empty(0).set_(storage, *place)
    return storage is not None


def _is_kept(holder: Holder, member: Member) -> bool:
    """Whether the caller could reach its copies without reading `optimizer.state` again."""
    if sys.getrefcount(holder.state) > 2:
        return True
    if member.param not in holder.state:
        return False
    if sys.getrefcount(holder.state[member.param]) > 2:
        return True
    return any(_is_tensor_kept(holder.state[member.param], key) for key in _keys_of(member))


def _check_holders_agree(library: Optimizer, member: Member, key: str, is_edited: bool) -> None:
    """Raises if ranks that hold the same data disagree on whether it was edited."""
    if member.block is not None and key != "step":
        flags = [0] * member.block.total
        flags[member.block.number] = _EDITED if is_edited else _NOT_EDITED
        merged = library._handle.merge_bits("taking up optimizer.state", flags)
        if _EDITED | _NOT_EDITED not in merged:
            return
    raise Error(
        f"the {key} of {member.what} was edited on some ranks only; each rank has a copy of "
        "it, so make the edit on all"
    )


class CopiedState:
    """Tracks the copies in `optimizer.state`. Each method is collective in a sharded optimizer."""

    def __init__(self) -> None:
        self.members: list[Member] = []
        self.may_be_stale = False
        self._digests: dict[Member, dict[str, object]] = {}
        """For each member whose entry shows the library's state: the digest of each copy."""
        self._steps: int | None = None
        """The optimizer's count when the copies were read."""

    @property
    def has_copies(self) -> bool:
        return bool(self._digests)

    def follow(self, members: Sequence[Member]) -> None:
        """The library starts a new member afresh, so whatever its entry holds is an edit."""
        known = set(self.members)
        members = [member for member in members if _keys_of(member)]
        self._digests |= {member: {} for member in members if member not in known}
        self.members = members

    def expect_other_entries(self) -> None:
        self._steps = None
        self._digests = {each: dict.fromkeys(_keys_of(each), _UNKNOWN) for each in self.members}

    def are_complete(self) -> bool:
        return len(self._digests) == len(self.members) and not self.may_be_stale

    def read_all(self, library: Optimizer, state: Entries, even_fresh: bool = False) -> None:
        """As in PyTorch, a parameter has no entry before its first step, unless `even_fresh`."""
        if self.may_be_stale and self._is_stale(library):
            self._refuse_stale_edits(library, state, any(map(any, self._edits(state).values())))
            self.refresh(library, state)
        for member in self.members:
            if member not in self._digests or (even_fresh and not self._digests[member]):
                self._read(library, state, member, even_fresh)
        self._steps = library.report().steps

    def refresh(self, library: Optimizer, state: Entries) -> None:
        """Reads the copies that exist again, into the same tensors."""
        for member in self.members:
            if member in self._digests:
                self._read(library, state, member, False)
        self._steps = library.report().steps if self._digests else None

    def _is_stale(self, library: Optimizer) -> bool:
        return self._steps not in (None, library.report().steps)

    def _read(self, library: Optimizer, state: Entries, member: Member, even_fresh: bool) -> None:
        has_entry = member.has_state(state.get(member.param))
        values = {}
        if member.is_cut:
            values["step"] = count_tensor(library.step_count(member.name))
        for key in member.copied if member.is_cut or has_entry else ():
            values[key] = member.new_array(key)
            library.read_state(member.name, member.copied[key], _tensors.as_real(values[key]))
        grown = (value for key, value in values.items() if key not in WEIGHT_LIKE_KEYS)
        if not (has_entry or (member.is_cut and (even_fresh or any(map(Tensor.any, grown))))):
            self._digests[member] = {}
            return
        # Without digests, an entry that an interrupt has left half read is not taken for an edit.
        self._digests.pop(member, None)
        entry = state.setdefault(member.param, {})
        for key, value in values.items():
            old = _tensors.local(entry.get(key))
            if torch.is_tensor(old) and (old.shape, old.dtype) == (value.shape, value.dtype):
                old.data.copy_(value)
            else:
                member.replace(entry, key, value)
        self._digests[member] = {key: _digest(entry[key]) for key in values}

    def _edits(self, state: Entries) -> dict[Member, list[bool]]:
        edits = {}
        for member in self.members:
            if (digests := self._digests.get(member)) is not None:
                entry = state.get(member.param, {})
                edits[member] = [_digest(entry.get(k)) != digests.get(k) for k in _keys_of(member)]
        return edits

    def _refuse_stale_edits(self, library: Optimizer, state: Entries, has_edits: bool) -> None:
        if has_edits and self._is_stale(library):
            self.refresh(library, state)
            raise Error(
                "optimizer.state was edited, and a graph was replayed before a call to step() had "
                "taken the edit up; the edit is refused, since it would undo those replays"
            )

    def take_edits(self, library: Optimizer, holder: Holder, adopt: Callable[[], object]) -> None:
        """`adopt` checks the entries, and runs before anything is written."""
        edits = self._edits(holder.state)
        flags = [_is_kept(holder, member) for member in edits] + [
            _EDITED if is_edited else _NOT_EDITED for row in edits.values() for is_edited in row
        ]
        merged = iter(library._handle.merge_bits("taking up optimizer.state", flags))
        kept = {member for member in edits if next(merged)}
        changes = []
        for member in edits:
            for key, is_edited in zip(_keys_of(member), edits[member], strict=True):
                found = next(merged)
                if member.is_cut and found == _EDITED | _NOT_EDITED:
                    _check_holders_agree(library, member, key, is_edited)
                if found & _EDITED:
                    changes.append((member, key))

        self._refuse_stale_edits(library, holder.state, bool(changes))
        if changes:
            adopt()
        for member, key in changes:
            entry = holder.state.get(member.param, {})
            self._write(library, member, key, entry)
            self._digests[member][key] = _digest(entry.get(key))
        for member in edits.keys() - kept:
            self._free(holder.state, member)
        if not self._digests:
            self._steps = None

    def _free(self, state: Entries, member: Member) -> None:
        del self._digests[member]
        if (entry := state.get(member.param)) is not None:
            for key in _keys_of(member):
                entry.pop(key, None)
            if not entry:
                del state[member.param]

    @staticmethod
    def _write(library: Optimizer, member: Member, key: str, entry: Entry) -> None:
        """Writes an entry's array or count to the library. A missing one starts afresh."""
        value = entry.get(key)
        if key == "step":
            # PyTorch's SGD has no count, and takes a buffer as the sign of an earlier step.
            count = int(entry.get("momentum_buffer") is not None) if value is None else value
            library.set_step_count(member.name, checked_count(f"the state of {member.what}", count))
            return
        if value is None:
            array = member.first_value(key)
        else:
            array = member.new_array(key).copy_(_tensors.local(value).detach())
        array = _tensors.as_real(array)
        if key == MASTER_KEY:  # writing a master sets the weight, which must not change here
            weight = _tensors.as_real(member.weight)
            # Remainders round a tie away from zero, as PyTorch does once the lowest bit is set.
            is_split = member.master == "remainder"
            nudged = (array.view(torch.int32) | 1).view(torch.float32) if is_split else array
            array.copy_(torch.where(nudged.to(weight.dtype) == weight, array, weight))
        library.write_state(member.name, member.copied[key], array)
