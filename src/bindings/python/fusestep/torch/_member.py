# SPDX-License-Identifier: Apache-2.0
"""A parameter as the library holds it, and the checks of its entry in `optimizer.state`."""

from collections.abc import Collection, Iterable, MutableMapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .. import Group
from .._settings import Master
from . import _groups, _tensors
from ._blocks import Block

Entry: TypeAlias = dict[str, Any]
Entries: TypeAlias = MutableMapping[Any, Entry]
"""The type of `optimizer.state`."""

MASTER_KEY = "master_param"
"""The same key as in TransformerEngine."""
AVERAGE_KEY = "average"
WEIGHT_LIKE_KEYS = (MASTER_KEY, AVERAGE_KEY, "z")
"""The arrays that start as the weight."""
NUMBER_KEYS = ("lr_max", "weight_sum")
"""The arrays that are one float64 number."""

_NARROW = (torch.float16, torch.bfloat16, torch.complex32)


def state_type(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def keys_of(param: Tensor, settings: _groups.Settings, part: int) -> dict[str, str]:
    """Returns the arrays in a parameter's entry. `part` says which of the group's rules it has."""
    keys = _groups.moment_keys(settings.rules[part])
    if param.dtype in _NARROW and settings.master in ("float32", "remainder"):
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


def is_array_of(param: Tensor, array: Any) -> bool:
    array = _tensors.local(array)
    return (
        torch.is_tensor(array)
        and array.layout == torch.strided
        and array.shape == _tensors.local(param).shape
        and (array.is_complex() if param.is_complex() else array.is_floating_point())
    )


def check_entry(
    name: str, param: Tensor, entry: Entry, keys: Iterable[str], required: Collection[str] = ()
) -> None:
    if missing := [key for key in required if key not in entry]:
        raise ValueError(f"the state of {name} lacks {missing}; is it another optimizer's?")
    for key in keys:
        if key in NUMBER_KEYS or entry.get(key) is None or is_array_of(param, entry[key]):
            continue
        array = _tensors.local(entry[key])
        found = f"{array.dtype} {tuple(array.shape)}" if torch.is_tensor(array) else type(array)
        raise ValueError(
            f"the state of {name} has {key} of {found}, expected dense "
            f"{'complex' if param.is_complex() else 'floating-point'} numbers of shape "
            f"{tuple(_tensors.local(param).shape)}"
        )


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, _tensors.is_lazy(tensor)


@dataclass(eq=False)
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
    live: dict[str, str] = field(init=False)
    """The entry's arrays that the kernels update in place."""
    copied: dict[str, str] = field(init=False)
    """The arrays that the library stores in its own format. The entry shows only copies."""
    source: Tensor = field(init=False)
    """An alias of the parameter's local elements, which keeps their memory alive."""
    weight: Tensor = field(init=False)
    """What the kernels update: `source`, or a dense copy where they cannot use that."""
    is_staged: bool = field(init=False)
    gradient_type: torch.dtype = field(init=False)

    def __post_init__(self) -> None:
        _tensors.drop_padding(self.param)
        _tensors.align(self.param)
        self.source = self.weight = source = _tensors.exported(self.what, self.param)
        is_odd = _tensors.is_lazy(source) or not _tensors.is_dense(source)
        self.is_staged = is_odd and not _tensors.repeats_elements(
            source
        )  # the library refuses that
        if self.is_staged:
            with torch.inference_mode(False):
                self.weight = torch.empty_like(source).copy_(source)
        wide = getattr(self.param, "grad_dtype", source.dtype) not in _NARROW
        self.gradient_type = state_type(source.dtype) if wide else source.dtype

    @property
    def what(self) -> str:
        return f'tensor "{self.name}"'

    def add_to(self, group: Group) -> None:
        # The library learns of a gradient type other than the weight's from a first gradient.
        is_wide = self.gradient_type != self.weight.dtype
        gradient = _tensors.as_real(self.new_array()) if is_wide else None
        piece = None if self.block is None else self.block.piece
        group.add(self.name, self.weight, gradient, use_weight_decay=self.decays, piece=piece)
        group._tensors[-1].callers_arrays = None if self.is_cut else list(self.keys.values())

    def divide_keys(self, callers_arrays: Collection[str]) -> None:
        """Splits the keys into `live` and `copied`, by the arrays that the library left to us."""
        self.live = {k: s for k, s in self.keys.items() if s in callers_arrays}
        self.copied = {k: s for k, s in self.keys.items() if k not in self.live}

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

    def new_array(self, key: str = "") -> Tensor:
        """Allocates an uninitialised array of state for this parameter."""
        with torch.inference_mode(False):  # an inference tensor could not be edited later
            if key in NUMBER_KEYS:
                return self.weight.new_empty((), dtype=torch.float64)
            return torch.empty_like(self.weight, dtype=state_type(self.weight.dtype))

    def first_value(self, key: str) -> Tensor:
        array = self.new_array(key)
        return array.copy_(self.source) if key in WEIGHT_LIKE_KEYS else array.zero_()

    def has_state(self, entry: Entry | None) -> bool:
        return entry is not None and any(entry.get(key) is not None for key in ("step", *self.keys))

    def check(self, entry: Entry) -> None:
        # Code that prunes rows knows only the moments, and a master can start again.
        if MASTER_KEY in self.keys and not is_array_of(self.param, entry.get(MASTER_KEY)):
            entry.pop(MASTER_KEY, None)
        check_entry(self.what, self.param, entry, self.keys)

    def replace(self, entry: Entry, key: str, values: Tensor) -> None:
        """Gives the entry's tensor other memory. Where it can, it stays the same object, so that a
        reference to it stays current."""
        old = entry.get(key) if key == "step" else _tensors.local(entry.get(key))
        if _tensors.can_take_memory(old) and torch._has_compatible_shallow_copy_type(old, values):
            old.data = values
        else:
            self.put(entry, key, values)

    def put(self, entry: Entry, key: str, values: Tensor) -> None:
        with torch.inference_mode(False):
            entry[key] = (
                values if key in ("step", *NUMBER_KEYS) else _tensors.like_param(self.param, values)
            )
