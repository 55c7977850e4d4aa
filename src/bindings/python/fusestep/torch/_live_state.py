# SPDX-License-Identifier: Apache-2.0
"""The tensors of `optimizer.state` that the kernels update in place."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import chain
from operator import call, itemgetter
from typing import Any

import torch
from torch import Tensor

from .._native import contents_are, placement_of
from . import _formats, _tensors
from ._contents import contents_of
from ._member import NUMBER_KEYS, Entries, Entry, Member, checked_count, count_tensor

Addresses = tuple[dict[str, int], int, bool]
"""A tensor's arrays and its count, as `bind_state` takes them."""

Noted = tuple[tuple[object, ...], list[object], list[Tensor], list[Tensor]]
"""A record for spotting changes: the dictionaries of the state, their contents, the arrays among
those, and the arrays together with the step counts."""

_count_of = itemgetter("step")


@cache
def _getter_of(*keys: str) -> Callable[[Any], Iterable[Tensor]]:
    """`itemgetter` returns a tuple only for two keys or more."""
    return itemgetter(*keys) if len(keys) > 1 else lambda entry: [entry[key] for key in keys]


class LiveState:
    """The parameters and their entries at one moment. Any change makes a new one."""

    @torch.inference_mode(False)  # nobody could edit an inference tensor later
    def __init__(
        self, members: Sequence[Member], state: Entries, needs_state: Callable[[Member], bool]
    ) -> None:
        """Completes the entries that exist or are needed, and readies their tensors."""
        self.started: list[Member] = []
        self.without_state: list[Member] = []
        self.staged: list[tuple[Tensor, Tensor]] = []
        """Views that the kernels cannot use, each with the dense copy that stands in for it."""
        self.addresses: list[Addresses] = []
        self._params = [member.param for member in members]
        self._owners: list[Tensor] = []
        self._array_getters: list[Callable[[Any], Iterable[Tensor]]] = []
        # These aliases keep the library's addresses valid, so that no new tensor can reuse one.
        self._aliases: list[Tensor] = []

        entries = self._find_entries(members, state, needs_state)
        if entries:
            _separate(members, entries)
        for member in self.started:
            entries[member] = state.setdefault(member.param, {})
        started = set(self.started)
        for member in members:
            if member.is_staged:
                self.staged.append((member.source, member.weight))
            self.addresses.append(self._adopt(member, entries.get(member), member in started))
        self._addresses_of = {
            member: addresses[0]
            for member, addresses in zip(members, self.addresses, strict=True)
            if member.is_cut and addresses[1]
        }
        self._are_plain = _tensors.PLAIN_TYPES.issuperset(map(type, self._params))
        self._noted: Noted = (None,), [], [], []
        arrays, counts = self._watched(state)
        self._forms = _tensors.Forms(arrays)
        self._pointers = list(map(Tensor.data_ptr, arrays + counts))
        # A placement does not show lazy flags, which come from conjugating a complex tensor.
        is_real = not self.staged and not any(map(Tensor.is_complex, arrays))
        self._placement = placement_of(Tensor, arrays + counts) if is_real else None
        self._note(state, arrays, counts)

    def _note(self, state: Entries, arrays: list[Tensor], counts: list[Tensor]) -> None:
        if self._are_plain:  # a DTensor's local tensor can be replaced unnoticed
            containers = (state, *map(state.get, self._owners))
            self._noted = containers, contents_of(containers), arrays, arrays + counts

    def _watched(self, state: Entries) -> tuple[list[Tensor], list[Tensor]]:
        entries: list[Any] = list(map(state.get, self._owners))
        arrays = [*self._params, *chain.from_iterable(map(call, self._array_getters, entries))]
        if not self._are_plain:
            arrays = list(map(_tensors.local, arrays))
        return arrays, list(map(_count_of, entries))

    def is_current(self, state: Entries) -> bool:
        try:
            containers, items, arrays, tensors = self._noted
            if state is containers[0] and contents_are(containers, items):
                if self._placement is None:
                    return self._match(arrays, tensors)
                is_in_place = placement_of(Tensor, tensors) == self._placement
                return is_in_place and not any(map(Tensor.is_neg, self._params))
            arrays, counts = self._watched(state)
            if not self._match(arrays, arrays + counts):
                return False
        except (KeyError, RuntimeError, TypeError):
            return False
        self._note(state, arrays, counts)
        return True

    def holds(self, member: Member, state: Entries) -> bool:
        """Whether the member's entry still has the arrays that were bound."""
        entry, bound = state.get(member.param, {}), self._addresses_of.get(member)
        return bound is not None and all(
            torch.is_tensor(entry.get(key)) and _tensors.local(entry[key]).data_ptr() == bound[name]
            for key, name in member.keys.items()
        )

    def _match(self, arrays: list[Tensor], tensors: list[Tensor]) -> bool:
        return self._forms.match(arrays) and list(map(Tensor.data_ptr, tensors)) == self._pointers

    def _find_entries(
        self, members: Sequence[Member], state: Entries, needs_state: Callable[[Member], bool]
    ) -> dict[Member, Entry]:
        entries = {}
        for member in members:
            if member.has_state(state.get(member.param)):
                entries[member] = state[member.param]
                member.check(entries[member])
            else:
                (self.started if needs_state(member) else self.without_state).append(member)
        return entries

    def _adopt(self, member: Member, entry: Entry | None, is_new: bool) -> Addresses:
        if entry is None:
            return {}, 0, False
        if entry or member.is_cut or member.narrow_type is not None:
            member.note_layout(entry)
        if is_new:
            count = entry["step"] = member.weight.new_zeros((), dtype=torch.float32)
        else:
            count = _adopt_count(member, entry)
        arrays = {}
        for key, name in member.keys.items():
            if entry.get(key) is None:
                member.put(entry, key, array := member.first_value(key))
            else:
                array = _adopt_array(member, entry, key, self.staged)
            arrays[name] = array.data_ptr()
            self._aliases.append(array.detach())
        self._aliases.append(count.detach())
        self._owners.append(member.param)
        self._array_getters.append(_getter_of(*member.keys))
        return arrays, count.data_ptr(), count.dtype == torch.float64


def _separate(members: Sequence[Member], entries: dict[Member, Entry]) -> None:
    """Gives a tensor of state its own memory if it shares that with a weight, a gradient or other
    state, as when one tensor of zeros was put in every entry."""

    def span(tensor: Tensor) -> tuple[int, int]:
        axes = zip(tensor.shape, tensor.stride(), strict=True)
        last = sum((size - 1) * stride for size, stride in axes)
        return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()

    def has_span(tensor: Tensor) -> bool:
        # Views with gaps may interleave without sharing an element.
        is_strided = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        return is_strided and tensor.numel() > 0 and _tensors.is_dense(tensor)

    spans: list[tuple[int, int, Member, str | None]] = []
    for member in members:
        own = [(None, member.source), (None, member.param.grad)]
        held = [(key, entries.get(member, {}).get(key)) for key in ("step", *member.keys)]
        for key, value in *own, *held:
            if has_span(tensor := _tensors.local(value)):
                spans.append((*span(tensor), member, key))
    spans.sort(key=lambda each: (each[0], each[3] is not None))

    def copy(member: Member, key: str) -> None:
        member.put(entries[member], key, _tensors.local(entries[member][key]).detach().clone())

    end, holder = 0, None  # the state that reaches furthest so far
    fixed_end = 0  # the same among weights and gradients
    for start, stop, member, key in spans:
        if key is None:
            if holder is not None and start < end:
                copy(*holder)
                end, holder = 0, None
            fixed_end = max(fixed_end, stop)
        elif start < max(end, fixed_end):
            copy(member, key)
        else:
            end, holder = stop, (member, key)


def _adopt_count(member: Member, entry: Entry) -> Tensor:
    count: Any = entry.get("step")
    device = member.weight.device
    has_buffer = "momentum_buffer" in member.keys and entry.get("momentum_buffer") is not None
    if count is None or ("momentum_buffer" in member.keys and not has_buffer):
        # PyTorch's SGD has no count. It knows a first step by the lack of a buffer.
        count = int(has_buffer)
    is_usable = (
        type(count) is Tensor
        and (count.device, count.numel()) == (device, 1)
        and count.dtype in (torch.float32, torch.float64)
        and not _tensors.is_lazy(count)
    )
    if not is_usable or device.type == "cpu":  # reading a GPU's would wait
        value = checked_count(f"the state of {member.what}", _tensors.local(count))
        if not is_usable or (value >= 2**24 and count.dtype == torch.float32):
            member.replace(entry, "step", count_tensor(value, device))
    adopted: Tensor = entry["step"]
    return adopted


def _adopt_array(
    member: Member, entry: Entry, key: str, staged: list[tuple[Tensor, Tensor]]
) -> Tensor:
    """Returns an array of the entry as memory that the kernels can use, converting it if needed."""
    array = _tensors.local(entry[key])
    if key in NUMBER_KEYS:
        if not (torch.is_tensor(array) and member.can_use(key, array)):
            array = entry[key] = member.new_array(key, None).fill_(float(array))
        return array
    if type(array) not in _tensors.PLAIN_TYPES or _tensors.is_dtensor(
        member.param
    ) != _tensors.is_dtensor(entry[key]):
        member.put(entry, key, array := _tensors.dequantized(array))
    if member.can_use(key, array):
        return array
    dense = member.stored(key, array.detach(), member.shard)
    # Whoever put a view here may go on reading its base.
    is_view = array._base is not None and not _tensors.repeats_elements(array)
    is_alike = (array.dtype, array.device, array.shape) == (dense.dtype, dense.device, dense.shape)
    if is_view and is_alike and _formats.shows_its_values(member.weight, dense):
        staged.append((array.detach(), dense))
    else:
        member.replace(entry, key, dense)
    return dense
