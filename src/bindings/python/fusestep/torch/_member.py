# SPDX-License-Identifier: Apache-2.0
"""A parameter as the library holds it, and the checks of its entry in `optimizer.state`."""

from collections.abc import Collection, Iterable, Mapping, MutableMapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .. import Group, Soap
from .._settings import Master, Matrices
from . import _formats, _groups, _tensors
from ._block_arrays import BLOCK_KEYS, BlockArray, is_matrix
from ._blocks import Block
from ._formats import MASTER_KEY, ORDER_KEY, SHARD_KEY, state_type

Entry: TypeAlias = dict[str, Any]
Entries: TypeAlias = MutableMapping[Any, Entry]
"""The type of `optimizer.state`."""

AVERAGE_KEY = "average"
WEIGHT_LIKE_KEYS = (MASTER_KEY, AVERAGE_KEY, "z")
"""The arrays that start as the weight."""
NUMBER_KEYS = ("lr_max", "weight_sum", "last_beta1")
"""The arrays that are one float64 number."""

_NOT_MOMENTS = frozenset((*WEIGHT_LIKE_KEYS, *NUMBER_KEYS, *BLOCK_KEYS))
_NARROW = (torch.float16, torch.bfloat16, torch.complex32)
_NARROW_MOMENTS = {8: torch.uint8, 16: torch.bfloat16}


def keys_of(param: Tensor, settings: _groups.Settings, part: int) -> dict[str, str]:
    """Returns the arrays in a parameter's entry, each with the library's name for it. `part` says
    which of the group's rules the parameter has."""
    keys = _groups.moment_keys(settings.rules[part])
    if isinstance(settings.rules[part], Soap) and is_matrix(param) and param.numel() > 0:
        keys |= {key: key for key in BLOCK_KEYS}
    if param.dtype in _NARROW and settings.master in (None, "float32", "remainder"):
        keys[MASTER_KEY] = "master"
    if settings.average is not None:
        keys[AVERAGE_KEY] = "average"
    return keys


def count_tensor(count: float, device: torch.device | None = None) -> Tensor:
    """Returns a step count as float32, as in PyTorch, or as float64 if it is too large for that."""
    with torch.inference_mode(False):
        dtype = torch.float32 if count < 2**24 else torch.float64
        return torch.tensor(int(count), dtype=dtype, device=device)


def checked_count(what: str, step: Any) -> int:
    try:
        if 0 <= float(step) < 2**62:
            return int(step)
    except (RuntimeError, TypeError, ValueError):
        pass
    raise ValueError(f"{what} has step {step}, expected a count")


def check_entry(
    name: str, param: Tensor, entry: Entry, keys: Iterable[str], required: Collection[str] = ()
) -> None:
    if missing := [key for key in required if key not in entry]:
        raise ValueError(f"the state of {name} lacks {missing}; is it another optimizer's?")
    weight = _tensors.local(param)
    for key in keys:
        array = _tensors.local(entry.get(key))
        has_own_shape = key in NUMBER_KEYS or key in BLOCK_KEYS
        if has_own_shape or array is None or fits(weight, key, array, entry.get(SHARD_KEY)):
            continue
        found = f"{array.dtype} {tuple(array.shape)}" if torch.is_tensor(array) else type(array)
        raise ValueError(
            f"the state of {name} has {key} of {found}, expected dense "
            f"{'complex' if param.is_complex() else 'floating-point'} numbers of shape "
            f"{tuple(weight.shape)}"
        )


def fits(weight: Tensor, key: str, array: Any, shard: tuple[int, int] | None) -> bool:
    """Whether it is a whole array of state for this weight, or one of this shard."""
    if _formats.is_whole(weight, key, array):
        return True
    if shard is None or not torch.is_tensor(array):
        return False
    count = shard[1] - shard[0]
    return array.shape == (_formats.coded_bytes(count) if array.dtype == torch.uint8 else count,)


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, _tensors.is_lazy(tensor)


@dataclass(eq=False, slots=True)
class Member:
    name: str
    param: Tensor
    keys: dict[str, str]
    """The arrays of its entry."""
    master: Master
    decays: bool
    block: Block | None
    is_cut: bool
    """Whether each rank holds only a shard of its state."""
    shard: tuple[int, int] | None = field(init=False, default=None)
    """If it is cut, the real elements that this rank owns."""
    block_arrays: dict[str, BlockArray] = field(init=False, default_factory=dict)
    narrow_type: torch.dtype | None = field(init=False, default=None)
    """That of its moments, if they are narrow."""
    source: Tensor = field(init=False)
    """An alias of the parameter's local elements, which keeps their memory alive."""
    weight: Tensor = field(init=False)
    """What the kernels update: `source`, or a copy if that is lazily negated or conjugated."""
    is_staged: bool = field(init=False)
    gradient_type: torch.dtype = field(init=False)

    def __post_init__(self) -> None:
        _tensors.drop_padding(self.param)
        _tensors.align(self.param)
        self.source = self.weight = source = _tensors.exported(self.what, self.param)
        # The library refuses a weight that repeats elements.
        self.is_staged = _tensors.is_lazy(source) and not _tensors.repeats_elements(source)
        if self.is_staged:
            with torch.inference_mode(False):
                self.weight = torch.empty_like(source).copy_(source)
        self.gradient_type = dtype = source.dtype
        if dtype in _NARROW and getattr(self.param, "grad_dtype", dtype) not in _NARROW:
            self.gradient_type = state_type(dtype)

    @property
    def what(self) -> str:
        return f'tensor "{self.name}"'

    def add_to(self, group: Group, matrices: Matrices, limits: Mapping[str, Any]) -> None:
        # The library learns of a gradient type other than the weight's from a first gradient.
        is_wide = self.gradient_type != self.weight.dtype
        gradient = _tensors.as_real(self.new_values()) if is_wide else None
        piece = None if self.block is None else self.block.piece
        group.add(
            self.name,
            self.weight,
            gradient,
            use_weight_decay=self.decays,
            piece=piece,
            matrices=matrices,
            **limits,
        )
        described: SimpleNamespace = group._tensors[-1]
        described.callers_arrays = list(self.keys.values())

    def take_shard(self, begin: int, end: int, moment_bits: int) -> None:
        """Learns how the library stores its state."""
        self.shard = (begin, end) if self.is_cut else None
        self.narrow_type = _NARROW_MOMENTS.get(moment_bits)

    def take_block_arrays(self, found: Mapping[str, tuple[list[int], list[int], int, int]]) -> None:
        for key, (shape, order, begin, end) in found.items():
            dtype = torch.float64 if key == "gradient_size" else state_type(self.weight.dtype)
            self.block_arrays[key] = BlockArray(torch.Size(shape), (*order,), dtype, (begin, end))

    def moved_source(self) -> Tensor:
        """Returns the parameter's current memory, or the old memory if it has changed its form."""
        return _tensors.local(self.param).detach() if self.keeps_form() else self.source

    def keeps_form(self) -> bool:
        present = _tensors.local(self.param)
        return (
            present.layout == torch.strided
            and _form(present) == _form(self.source)
            and _tensors.is_aligned(present)
        )

    # The arrays of its state. Call these outside inference mode, or nobody could edit the results.

    def new_values(self, key: str = "") -> Tensor:
        """Allocates an uninitialised array like the weight or like `key`, whole and in full
        precision."""
        if key in self.block_arrays:
            return self.new_array(key, None)
        return torch.empty_like(self.weight, dtype=state_type(self.weight.dtype))

    def type_of(self, key: str) -> torch.dtype:
        if key == MASTER_KEY and self.master == "remainder":
            return torch.int16
        if key in NUMBER_KEYS:
            return torch.float64
        if self.narrow_type is None or key in WEIGHT_LIKE_KEYS:
            return state_type(self.weight.dtype)
        return self.narrow_type

    def new_array(
        self, key: str, shard: tuple[int, int] | None, device: torch.device | str | None = None
    ) -> Tensor:
        """Allocates an uninitialised array of state, as it is stored."""
        dtype, like = self.type_of(key), self.weight
        if key in self.block_arrays:
            return self.block_arrays[key].new(shard is None, device or like.device)
        if key in NUMBER_KEYS:
            return like.new_empty((), dtype=dtype, device=device)
        if shard is None and dtype != torch.uint8:
            like = like if dtype.is_complex else _tensors.as_real(like)
            return torch.empty_like(like, dtype=dtype, device=device)
        count = _formats.flat(like).numel() if shard is None else shard[1] - shard[0]
        count = _formats.coded_bytes(count) if dtype == torch.uint8 else count
        return like.new_empty(count, dtype=dtype.to_real(), device=device)

    def first_value(self, key: str) -> Tensor:
        if self.shard is None and self.narrow_type is None and key not in _NOT_MOMENTS:
            return torch.zeros_like(self.weight, dtype=state_type(self.weight.dtype))
        if key not in WEIGHT_LIKE_KEYS or self.type_of(key) == torch.int16:
            return self.new_array(key, self.shard).zero_()
        if self.shard is None:
            return self.new_values().copy_(self.source)
        return self.stored(key, self.source, self.shard)

    def stored(
        self, key: str, array: Tensor, shard: tuple[int, int] | None, device: str | None = None
    ) -> Tensor:
        """Returns a copy of an array that `fits`, as it is stored. Codes are in the weight's
        order."""
        if key in self.block_arrays:
            return self.block_arrays[key].stored(array, shard is None, device or self.weight.device)
        target = self.new_array(key, shard, device)
        part = slice(*shard or (None,))
        if self.is_staged:
            self.weight.copy_(self.source)
        weight = _formats.flat(self.weight)[part]
        # Remainders must not pass through the weights, which may be loaded later.
        is_as_stored = array.dtype == target.dtype == torch.int16
        if _formats.is_whole(self.weight, key, array):
            dense = (
                torch.empty_like(self.weight, dtype=array.dtype)
                if is_as_stored
                else self.new_values()
            )
            order = _formats.order_of(self.weight)
            dense.copy_(
                array if is_as_stored else _formats.values_of(self.weight, key, array, order)
            )
            values = _formats.flat(dense)[part]
        else:
            values = array if is_as_stored else _formats.widened(key, array, weight)
        _formats.narrow(key, values.to(weight.device), weight, _formats.flat(target))
        return target

    def can_use(self, key: str, array: Tensor) -> bool:
        """Whether the kernels can update it as it is."""
        like = self.new_array(key, self.shard, "meta")
        return (
            array.shape == like.shape
            and array.device == self.weight.device
            and _tensors.is_laid_out_as(array, like, like.dtype)
        )

    # Its entry

    def has_state(self, entry: Entry | None) -> bool:
        return entry is not None and any(entry.get(key) is not None for key in ("step", *self.keys))

    def check(self, entry: Entry) -> None:
        if (shard := entry.get(SHARD_KEY)) not in (None, self.shard):
            raise ValueError(
                f"the state of {self.what} is of elements {shard}, but this rank holds "
                f"{self.shard or 'all'}; call consolidate_state_dict() before you save it"
            )
        # Code that prunes rows knows only the moments, and a master can start again.
        if not fits(self.weight, MASTER_KEY, _tensors.local(entry.get(MASTER_KEY)), shard):
            entry.pop(MASTER_KEY, None)
        check_entry(self.what, self.param, entry, self.keys)
        for key, expected in self.block_arrays.items():
            if (array := entry.get(key)) is None or expected.fits(array, self.is_cut):
                continue
            if entry.get("step", 1):
                raise ValueError(
                    f"the state of {self.what} has {key} of shape "
                    f"{tuple(getattr(array, 'shape', ()))}, expected {tuple(expected.shape)}; "
                    "max_block_size and matrices cannot change in a run"
                )
            del entry[key]  # no step has used it

    def note_layout(self, entry: Entry) -> None:
        """Makes the entry say how its arrays are stored. Codes in another order are decoded."""
        order = _formats.order_of(self.weight) if self.narrow_type == torch.uint8 else ()
        former = tuple(entry.get(ORDER_KEY, ()))
        for key in self.keys if former != _formats.order_of(self.weight) else ():
            array = _tensors.local(entry.get(key))
            if _formats.is_whole(self.weight, key, array) and array.dtype == torch.uint8:
                self.put(entry, key, _formats.values_of(self.weight, key, array, former))
        for key, value in (ORDER_KEY, order), (SHARD_KEY, self.shard):
            entry.update({key: value}) if value else entry.pop(key, None)

    def replace(self, entry: Entry, key: str, values: Tensor) -> None:
        """Gives the entry's tensor other memory. If that shows its values, it stays the same
        object, so that a reference to it stays current."""
        old = entry.get(key) if key == "step" else _tensors.local(entry.get(key))
        is_alike = key == "step" or _formats.shows_its_values(self.weight, values)
        if is_alike and _tensors.can_take_memory(old) and old.device.type == values.device.type:
            old.data = values
        else:
            self.put(entry, key, values)

    def put(self, entry: Entry, key: str, values: Tensor) -> None:
        is_like_param = key not in ("step", *NUMBER_KEYS) and _tensors.is_dtensor(self.param)
        if is_like_param and not self.is_cut and _formats.shows_its_values(self.weight, values):
            values = _tensors.like_param(self.param, values)
        entry[key] = values
