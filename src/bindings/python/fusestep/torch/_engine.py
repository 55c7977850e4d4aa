# SPDX-License-Identifier: Apache-2.0
"""A `fusestep.Optimizer` that follows PyTorch parameters as their memory and gradients change."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import compress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from .. import Binding, Error, Group, Optimizer, Piece
from .._settings import Master, State
from . import _tensors

MASTER_KEY = "master_param"
"""A master's name in a parameter's state, as in TransformerEngine."""

_gradient_of = attrgetter("grad")
_version_of = attrgetter("_version")
_NARROW = (torch.float16, torch.bfloat16)


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


@dataclass(eq=False)
class Member:
    """A parameter as the library holds it."""

    name: str
    param: Tensor
    moments: Mapping[str, State]
    """By their keys in PyTorch's state."""
    master: Master
    decays: bool
    piece: Piece | None
    weight: Tensor = field(init=False)
    has_master: bool = field(init=False)
    gradient_type: torch.dtype = field(init=False)

    def __post_init__(self) -> None:
        _tensors.drop_padding(self.param)
        _tensors.align(self.param)
        self.weight = _tensors.exported(f'tensor "{self.name}"', self.param)
        is_narrow = self.weight.dtype in _NARROW
        self.has_master = is_narrow and self.master in ("float32", "remainder")
        wide = is_narrow and getattr(self.param, "grad_dtype", self.weight.dtype) not in _NARROW
        self.gradient_type = torch.float32 if wide else self.weight.dtype

    def add_to(self, group: Group) -> None:
        # The library learns of a gradient type other than the weight's from a first gradient.
        is_wide = self.gradient_type != self.weight.dtype
        gradient = self.new_array() if is_wide else None
        group.add(self.name, self.weight, gradient, use_weight_decay=self.decays, piece=self.piece)

    def new_array(self) -> Tensor:
        """Room for one of its arrays of state."""
        dtype = torch.float32 if self.weight.dtype in _NARROW else self.weight.dtype
        with torch.inference_mode(False):  # an inference tensor would not count its edits
            return torch.empty_like(self.weight, dtype=dtype)


class Engine:
    def __init__(self, device: torch.device, options: dict[str, Any]) -> None:
        gpu = device.index if device.type == "cuda" else None
        self.device = device
        self._stream = _tensors.stream_of(device)
        self._library = Optimizer([], _gpu=gpu, stream=self._stream, **options)
        self.was_captured = False
        """A graph holds its step, and so changes its state and its settings unseen."""
        self.read_by_graphs: list[object] = []
        """Kept alive, as a replay reads them even after the caller has replaced them."""
        self.members: list[Member] = []
        self.accumulates = "accumulation" in options and options["accumulation"].calls > 1
        self.window_scale: float | None = None
        """The loss scale in the sums of the latest accumulation window."""
        self._is_sharded = options["sharding"] is not None
        # A step walks these lists with map(), which is several times as fast as a loop.
        self._params: list[Tensor] = []
        self._addresses: list[int] = []
        self._all_plain = True
        self._with_masters: list[Member] = []
        self._params_with_masters: list[Tensor] = []
        self._versions: list[int] = []

    @property
    def library(self) -> Optimizer:
        """On PyTorch's current stream, so that each call follows the work that came before it."""
        if self._stream is not None and (stream := _tensors.stream_of(self.device)) is not None:
            self._library._handle.use_stream(stream)
        return self._library

    def add_group(self, group: Group, members: Sequence[Member]) -> None:
        for member in members:
            member.add_to(group)
        self._forget_gradients()
        self.library.add_group(group)
        self.members += members
        self._params += [member.param for member in members]
        self._addresses += [member.weight.data_ptr() for member in members]
        self._all_plain &= all(type(member.param) in _tensors.PLAIN_TYPES for member in members)
        for member in members:
            if member.has_master:
                self._with_masters.append(member)
                self._params_with_masters.append(member.param)
                self._versions.append(member.param._version)

    def _forget_gradients(self) -> None:
        """A freed gradient's memory may have become a weight, which the library would refuse."""
        self.library._handle.borrow_gradients([None] * len(self._params), to_dlpack)

    def follow_weights(self) -> bool:
        """Takes up weights that were moved or edited. False if one changed its form."""
        weights = self._params if self._all_plain else list(map(_tensors.local, self._params))
        addresses = list(map(Tensor.data_ptr, weights))
        if addresses != self._addresses and not self._rebind_weights(weights):
            return False
        self._addresses = addresses
        if self._with_masters:
            versions = list(map(_version_of, self._params_with_masters))
            if versions != self._versions:
                edited = map(int.__ne__, versions, self._versions)
                for member in compress(self._with_masters, edited):
                    self._refresh_master(member)
                self._versions = versions
        return True

    def _rebind_weights(self, weights: Sequence[Tensor]) -> bool:
        moved = {
            member: weight.detach()
            for member, weight, address in zip(self.members, weights, self._addresses, strict=True)
            if weight.data_ptr() != address
        }
        if any(_form(weight) != _form(member.weight) for member, weight in moved.items()):
            return False
        if not all(map(_tensors.is_aligned, moved.values())):
            return False
        self.library.rebind(
            Binding(member.name, weight=weight, gradient=None) for member, weight in moved.items()
        )
        for member, weight in moved.items():
            member.weight = weight
            if member.has_master:
                self._refresh_master(member)
        return True

    def _refresh_master(self, member: Member) -> None:
        if self._is_sharded:  # reading is collective, and an edit may be one rank's alone
            self.library.refresh_masters(member.name)
        else:
            self._write_master(member, self._read(member, "master"))

    def _write_master(self, member: Member, master: Tensor) -> None:
        """The weight has the last word: a master stands only where it still rounds to it."""
        weight = member.weight
        # Remainders round a tie away from zero, as PyTorch does once the lowest bit is set.
        is_split = member.master == "remainder"
        nudged = (master.view(torch.int32) | 1).view(torch.float32) if is_split else master
        stands = nudged.to(weight.dtype) == weight
        self._write(member, "master", torch.where(stands, master, weight))

    def _read(self, member: Member, state: State) -> Tensor:
        array = member.new_array()
        self.library.read_state(member.name, state, array)
        return array

    def _write(self, member: Member, state: State, values: Tensor) -> None:
        array = member.new_array().copy_(values)
        self.library.write_state(member.name, state, array)

    def step(self, loss_scale: Tensor | None, overflow: Tensor | None) -> None:
        handle = self.library._handle
        gradients = list(map(_gradient_of, self._params))
        try:
            if not _tensors.PLAIN_TYPES.issuperset(map(type, gradients)):
                raise TypeError
            handle.borrow_gradients(gradients, to_dlpack)
        except (BufferError, RuntimeError, TypeError):
            # The slow way mends what can be mended, and has the words for the rest.
            gradients = self._borrow_conformed_gradients()
        if self.accumulates:
            gradients, loss_scale = self._at_window_scale(gradients, loss_scale)
        handle.step(1.0, False, loss_scale, overflow, False, _tensors.stream_of(self.device))
        if self._is_sharded or self.accumulates:  # another rank's or call's gradient counts too
            self.count_writes(self._params)
        else:
            pairs = zip(self._params, gradients, strict=False)
            self.count_writes([param for param, gradient in pairs if gradient is not None])

    def _borrow_conformed_gradients(self) -> list[Tensor | None]:
        try:
            with torch.no_grad():
                gradients = [
                    _tensors.conformed_gradient(member.name, member.param, member.gradient_type)
                    for member in self.members
                ]
            self.library._handle.borrow_gradients(gradients, to_dlpack)
        except Exception:
            if self._is_sharded and not self.accumulates:
                with suppress(Error):  # the other ranks are waiting in their step: fail it too
                    self.library.step(gradient_multiplier=math.nan)
            raise
        return gradients

    def _at_window_scale(
        self, gradients: list[Tensor | None], loss_scale: Tensor | None
    ) -> tuple[list[Tensor | None], Tensor | None]:
        """Binds copies at the scale of the open window's first call, if this call's differs. A
        GradScaler moves within a window when another optimizer overflows."""
        scale = None if loss_scale is None else float(loss_scale)
        if scale == self.window_scale or not self.library.report().window_calls:
            self.window_scale = scale
            return gradients, loss_scale
        if loss_scale is None or self.window_scale is None:
            raise Error(
                "some gradients of this accumulation window are scaled and some are not; call "
                "unscale_ before all of its steps or before none"
            )
        kept = torch.full_like(loss_scale, self.window_scale)
        factor = float(kept / loss_scale)
        copies = [None if each is None else each.detach() * factor for each in gradients]
        self.library._handle.borrow_gradients(copies, to_dlpack)
        return copies, kept

    def count_writes(self, params: list[Tensor]) -> None:
        """Tells autograd that the library wrote these weights, and notes that no caller did."""
        increment_version(params)
        if self._with_masters:
            self._versions = list(map(_version_of, self._params_with_masters))

    def read_state(self, member: Member) -> dict[str, Tensor]:
        """A copy in PyTorch's form. As there, it is empty before the parameter's first step."""
        count = self.library.step_count(member.name)
        arrays = {key: self._read(member, state) for key, state in member.moments.items()}
        if count == 0 and member.piece is None and not any(map(Tensor.any, arrays.values())):
            return {}
        if member.has_master:
            arrays[MASTER_KEY] = self._read(member, "master")
        with torch.inference_mode(False):
            step = torch.tensor(count, dtype=torch.float32 if count <= 2**24 else torch.float64)
            whole = {key: _tensors.like_param(member.param, part) for key, part in arrays.items()}
        return {"step": step, **whole}

    def write_state(self, member: Member, entry: Mapping[str, Any]) -> None:
        """What the entry lacks starts afresh."""
        self.library.reset_state(member.name)
        self.library.set_step_count(member.name, int(entry.get("step", 0)))
        for key, state in member.moments.items():
            if key in entry:
                self._write(member, state, _tensors.local(entry[key]).detach())
        if member.has_master and MASTER_KEY in entry:
            master = _tensors.local(entry[MASTER_KEY]).detach()
            self._write_master(member, master.to(self.device, torch.float32))
