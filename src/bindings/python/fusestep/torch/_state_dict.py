# SPDX-License-Identifier: Apache-2.0
"""`state_dict` and `load_state_dict`: between live entries and those in PyTorch's form."""

import dataclasses
import gc
import weakref
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from . import _blocks, _formats, _stored, _tensors
from ._block_arrays import BLOCK_KEYS, BlockArray
from ._formats import MASTER_KEY, ORDER_KEY, SHARD_KEY
from ._groups import SHOWN_KEY, ParamGroup, average_of
from ._member import NUMBER_KEYS, Entries, Entry, check_entry, checked_count, count_tensor, fits
from ._stored import Contents, StoredArray

PROGRAMS_KEYS = ("param_names", "decoupled_weight_decay", "adam_w_mode")
"""The keys of a group that saved state does not simply replace."""
ARRAY_KEYS = (
    "exp_avg",
    "exp_avg_sq",
    "max_exp_avg_sq",
    "momentum_buffer",
    MASTER_KEY,
    "average",
    "z",
)


def _copy(value: Any) -> Any:
    return value.detach().clone() if torch.is_tensor(value) else value


class Loan:
    """The memory that `state_dict`s share with the live state, until something changes that."""

    def __init__(self) -> None:
        self._aliases: list[tuple[weakref.ref[Tensor], weakref.ref[Any], Tensor | None]] = []
        self._edits: dict[Contents, tuple[Entry, Tensor]] = {}

    def alias(self, live: Tensor, can_move: bool = True) -> Tensor:
        """The alias has a storage of its own, which lives exactly as long as any view of it."""
        if type(live) is not Tensor or live.layout != torch.strided or _tensors.is_lazy(live):
            return live.detach().clone()
        alias = from_dlpack(to_dlpack(live.detach()))
        holders = weakref.ref(alias), weakref.ref(alias.untyped_storage())
        self._aliases.append((*holders, live if can_move else None))
        return alias

    def _held_bytes(self) -> int:
        storages = (storage() for _, storage, _ in self._aliases)
        return sum(storage.nbytes() for storage in storages if storage is not None)

    def is_held(self) -> bool:
        return bool(self._edits) or self._held_bytes() > 0

    def lend(
        self, param: Tensor, entry: Entry, weight: Tensor, block_arrays: Mapping[str, BlockArray]
    ) -> Entry:
        """Returns an entry for a `state_dict`. `weight` is the dense tensor that the kernels
        use."""
        lent, shard = dict(entry), entry.get(SHARD_KEY)
        lent.pop(SHARD_KEY, None)
        for key, value in entry.items():
            if not torch.is_tensor(value):
                continue
            array = self.alias(_tensors.local(value))
            is_array = key in ARRAY_KEYS and fits(weight, key, array, shard)
            note_edit = partial(_note_edit, weakref.ref(self), entry, value)
            if key in block_arrays and array.ndim == 1:
                lent[key] = _stored.presented_blocks(key, array, block_arrays[key], note_edit)
            elif is_array and weight.numel() == 0:
                lent[key] = _tensors.like_param(param, weight.to(_formats.state_type(weight.dtype)))
            elif is_array and (shard or not _formats.shows_its_values(weight, array)):
                is_whole = shard is None or (
                    _formats.is_whole(weight, key, array)
                    and shard != (0, _formats.flat(weight).numel())
                )
                source = _tensors.local(param).detach()
                lent[key] = _stored.presented(
                    param,
                    key,
                    array,
                    self.alias(source, False) if array.dtype == torch.int16 else source,
                    tuple(entry.get(ORDER_KEY, ())) if is_whole else _formats.order_of(weight),
                    None if is_whole else shard,
                    note_edit,
                )
            else:
                lent[key] = _tensors.like_param(value, array)
        return lent

    def take_edits(self) -> None:
        """Some programs load a checkpoint by filling a `state_dict` in place. That reaches plain
        arrays by itself, and the others here."""
        for contents, (entry, live) in self._edits.items():
            if entry.get(contents.key) is live:
                entry[contents.key] = contents.current().clone()
        self._edits = {}

    @torch.inference_mode(False)
    def end(self) -> None:
        """Gives every `state_dict` that is still held a memory of its own."""
        self.take_edits()
        # torch.save leaves what it has written in a cycle of references.
        for generation, worthwhile_bytes in (1, 0), (2, 1 << 26):
            if self._held_bytes() > worthwhile_bytes:
                gc.collect(generation)
        for tensor, storage, live in self._aliases:
            if (alias := tensor()) is not None:
                alias.data = alias.clone()
            if storage() is not None and live is not None:  # a view cannot be moved
                live.data = live.clone()
        self._aliases = []


def _note_edit(loan: "weakref.ref[Loan]", entry: Entry, live: Tensor, contents: Contents) -> None:
    if (self := loan()) is not None:
        self._edits[contents] = entry, live


def exact_step(step: Any, exact_count: int | None) -> Any:
    """`exact_count` is the library's count, which a float32 may show rounded."""
    is_large = exact_count is not None and exact_count >= 2**24 and torch.is_tensor(step)
    if is_large and bool(step == torch.full_like(step, exact_count)):  # type: ignore[arg-type]
        return count_tensor(exact_count)  # type: ignore[arg-type]
    return step


def largest_count(entries: Iterable[Entry]) -> int:
    return max((int(entry.get("step") or 0) for entry in entries), default=0)


def complete_group(group: ParamGroup) -> None:
    """Add no further keys to a saved group: `torch.distributed.checkpoint` would then refuse the
    files of earlier releases, which lack them."""
    group.update({key: _copy(value) for key, value in group.items()})
    if (average := average_of(group.get("average"))) is not None:
        group["average"] = dataclasses.asdict(average)


def of_whole_mesh(param: Tensor, entry: Entry) -> Entry:
    """Gathers the blocks of a DTensor's entry, as values in host memory. Collective."""
    weight, whole = _tensors.local(param).detach(), dict(entry)
    order = tuple(whole.pop(ORDER_KEY, ()))
    for key, value in entry.items():
        if key in ARRAY_KEYS and value is not None:
            values = _formats.values_of(weight, key, _tensors.local(value).to(weight.device), order)
            value = _tensors.like_param(param, values)
        if _tensors.is_dtensor(value):
            whole[key] = value.full_tensor().cpu()
    return whole


def unwrapped(param: Tensor, entry: Entry) -> Entry:
    """Returns a saved entry with plain local arrays, in any stored form. Nothing is copied."""
    plain, shape = dict(entry), _tensors.local(param).shape
    for key in entry.keys() & {*ARRAY_KEYS}:
        array = _tensors.local(entry[key])
        if isinstance(array, StoredArray):
            if array.contents.shard is not None:
                plain[SHARD_KEY] = array.contents.shard
            array = array.contents.current()
        elif torch.is_tensor(array):
            array = _tensors.dequantized(array)
            if array.shape == param.shape != shape:  # of a whole DTensor
                ends = zip(_blocks.offsets_of(param), shape, strict=True)
                array = array[tuple(slice(first, first + size) for first, size in ends)]
        plain[key] = array
    for key in entry.keys() & {*BLOCK_KEYS}:
        if isinstance(entry[key], StoredArray):
            plain[key] = entry[key].contents.current()
    return plain


@dataclass
class Consolidation:
    entries: dict[Tensor, Entry]
    """The whole state. It is empty on the ranks that do not keep it."""
    versions: list[tuple[int, int]]
    """Those of the live state that it was made from."""


def versions_of(state: Entries) -> list[tuple[int, int]]:
    arrays = (
        entry.get(key) for entry in state.values() for key in ("step", *ARRAY_KEYS, *BLOCK_KEYS)
    )
    return [
        (id(each), each._version)
        for each in arrays
        if torch.is_tensor(each) and not each.is_inference()
    ]


def leave_shards_to_keeper(entry: Entry) -> None:
    for array in entry.values():
        if isinstance(array, StoredArray) and array.contents.shard is not None:
            array.contents.is_saved_elsewhere = True


@dataclass
class Sealed:
    """Hides an entry from `load_state_dict`, which would round it to the weight's type."""

    entry: Entry


def sealed_entry(
    name: str, param: Tensor, entry: Entry, keys: Collection[str], required: Collection[str]
) -> Sealed:
    """A checked entry, whose tensors are still the caller's."""
    shape = _tensors.local(param).shape
    for key in entry.keys() & {*ARRAY_KEYS}:
        array = _tensors.local(entry[key])
        found = array.shape if isinstance(array, StoredArray) else None
        if (found := getattr(array, _stored.SHAPE_ATTRIBUTE, found)) not in (None, shape):
            raise ValueError(
                f"the state of {name} has {key} of shape {tuple(found)}, expected {tuple(shape)}"
            )
    entry = unwrapped(param, entry)
    # A remainder belongs to a bf16 weight. Any other weight starts its own master.
    if (
        getattr(entry.get(MASTER_KEY), "dtype", None) == torch.int16
        and param.dtype != torch.bfloat16
    ):
        del entry[MASTER_KEY]
    check_entry(name, param, entry, keys, required)
    return Sealed(
        entry | {"step": count_tensor(checked_count(f"the state of {name}", entry["step"]))}
    )


def own_copy(param: Tensor, key: str, value: Tensor) -> Tensor:
    """Copies a loaded tensor, to the parameter's device if it is one of ours."""
    if key not in (*ARRAY_KEYS, *NUMBER_KEYS):
        return value.detach().clone()
    device = param.device if _tensors.is_served(param.device) else None
    array = _tensors.local(value).detach().to(device, copy=True)
    is_like_param = key in ARRAY_KEYS and _formats.shows_its_values(_tensors.local(param), array)
    return _tensors.like_param(param, array) if is_like_param else array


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
