# SPDX-License-Identifier: Apache-2.0
"""An array in a `state_dict` whose stored form is not its values: codes, remainders or a shard."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .. import Error
from . import _blocks, _formats, _tensors
from ._block_arrays import BlockArray

SHAPE_ATTRIBUTE = "shape_of_values"
"""Codes are flat, so in a pickle their tensor carries this."""

Box = tuple[list[int], list[int], int]
"""The offsets and sizes of a part of a tensor, and the place of its first element in memory."""


def _boxes(shape: Sequence[int], begin: int, end: int) -> Iterator[Box]:
    """Covers a range of a row-major tensor's elements."""
    if not shape and begin < end:
        yield [], [], 0
    while shape and begin < end:
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        offsets = [begin // stride % size for stride, size in zip(strides, shape, strict=True)]
        axis = next(k for k, n in enumerate(strides) if begin % n == 0 and begin + n <= end)
        count = min((end - begin) // strides[axis], shape[axis] - offsets[axis])
        yield offsets, [1] * axis + [count, *shape[axis + 1 :]], begin
        begin += count * strides[axis]


@dataclass(eq=False)
class Contents:
    key: str
    array: Tensor
    """As it is stored."""
    weight: Tensor
    """The parameter's local elements. It has their values only beside remainders."""
    order: _formats.Order
    shard: tuple[int, int] | None
    whole_shape: torch.Size
    offsets: Sequence[int]
    """Those of the parameter's local elements."""
    note_edit: Callable[["Contents"], object] | None = None
    opened: Tensor | None = None
    """The values, once someone may have a view of them. They then count in place of `array`."""
    is_saved_elsewhere: bool = False
    """Whether another rank has consolidated this shard."""

    def values(self) -> Tensor:
        if self.opened is not None:
            return self.opened
        if self.shard is None:
            return _formats.values_of(self.weight, self.key, self.array, self.order)
        begin, end = self.shard
        weight = self.array.new_empty(()).expand(end - begin)
        if self.array.dtype == torch.int16:
            weight = self.weight.permute(self.order or (*range(self.weight.ndim),)).flatten()[
                begin:end
            ]
        return _formats.widened(self.key, self.array, weight)

    def open(self, for_edit: bool) -> Tensor:
        if self.opened is None:
            values = self.values()
            self.opened = values.clone() if values is self.array else values
        if for_edit and self.note_edit is not None:
            self.note_edit(self)
        return self.opened

    def current(self) -> Tensor:
        return self.array if self.opened is None else self.opened

    def copied(self, change: Callable[[Tensor], Tensor]) -> "Contents":
        has_remainders = self.array.dtype == torch.int16
        return replace(
            self,
            array=change(self.array),
            weight=change(self.weight) if has_remainders else self.weight,
            opened=None if self.opened is None else change(self.opened),
            note_edit=None,
        )

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no tie to the live state."""
        return vars(self) | {"note_edit": None}

    def boxes(self) -> list[Box]:
        shape, parts = self.weight.shape, 1 + self.weight.is_complex()
        if self.shard is None:
            return [(list(self.offsets), list(shape), 0)]
        order, (begin, end) = self.order or range(len(shape)), (n // parts for n in self.shard)
        places = [order.index(axis) for axis in range(len(shape))]
        return [
            (
                [offsets[place] + self.offsets[axis] for axis, place in enumerate(places)],
                [sizes[place] for place in places],
                first - begin,
            )
            for offsets, sizes, first in _boxes([shape[axis] for axis in order], begin, end)
        ]

    def part(self, offsets: Sequence[int] | None) -> Tensor:
        values = self.values()
        if self.shard is None:
            return values
        _, sizes, first = next(box for box in self.boxes() if box[0] == list(offsets or ()))
        if self.weight.is_complex():
            values = torch.view_as_complex(values.view(-1, 2))
        return _formats.in_order(values[first:][: math.prod(sizes)], torch.Size(sizes), self.order)

    def refuse_shard(self) -> None:
        if self.shard is not None:
            raise Error(
                f"this {self.key} holds only one rank's shard; first call the optimizer's "
                "consolidate_state_dict() on all ranks, or use torch.distributed.checkpoint or the "
                "optimizer's save"
            )


class StoredArray(Tensor):
    """To operations and to `torch.distributed.checkpoint`, it is a tensor of full precision in the
    parameter's shape. A pickle holds it as it is stored, in a plain tensor."""

    contents: Contents
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, contents: Contents) -> Self:
        weight, dtype = contents.weight, _formats.state_type(contents.weight.dtype)
        self: Any = Tensor._make_wrapper_subclass(  # type: ignore[attr-defined]
            cls, weight.shape, dtype=dtype, device=contents.array.device
        )
        self.contents = contents
        return self  # type: ignore[no-any-return]

    @classmethod
    def __torch_dispatch__(
        cls, function: Any, _types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        aten, keywords = torch.ops.aten, keywords or {}
        first = arguments[0]
        if function is aten.detach.default:
            return cls(first.contents)
        if function is aten._to_copy.default and keywords.get("dtype", first.dtype) == first.dtype:
            device = keywords.get("device")
            return cls(first.contents.copied(lambda each: each.to(device, copy=True)))
        if function is aten.new_empty.default and tuple(arguments[1]) == first.shape:
            # async_save makes one of these, and gives it a copy of our attributes.
            stand_in = first.contents.array.new_empty(0, device=keywords.get("device"))
            values = torch.empty(
                first.shape, dtype=keywords.get("dtype", first.dtype), device=stand_in.device
            )
            if values.dtype == first.dtype:
                return cls(
                    replace(
                        first.contents, array=stand_in, shard=None, note_edit=None, opened=values
                    )
                )
        is_edit = function.overloadpacket.__name__.endswith("_")

        def plain(array: StoredArray) -> Tensor:
            array.contents.refuse_shard()
            may_change = is_edit or function.is_view or "out" in keywords
            return array.contents.open(is_edit) if may_change else array.contents.values()

        arguments, keywords = tree_map_only(cls, plain, (arguments, keywords))
        return function(*arguments, **keywords)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"StoredArray(shape={tuple(self.shape)}, stored={self.contents.current()!r})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return type(self)(self.contents.copied(lambda each: copy.deepcopy(each, memo)))

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.contents.refuse_shard()
        stored = self.contents.current().detach()
        if stored.dtype == torch.uint8:
            setattr(stored, SHAPE_ATTRIBUTE, tuple(self.shape))
        return stored.__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    # What torch.distributed.checkpoint asks of a tensor that is not plain.

    def __create_write_items__(self, name: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        return [
            planner.WriteItem(
                metadata.MetadataIndex(name, chunk.offsets),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(
                    chunk, metadata.TensorProperties(self.dtype), self.contents.whole_shape
                ),
            )
            for chunk in self._chunks()
            if not self.contents.is_saved_elsewhere
        ]

    def __create_chunk_list__(self) -> list[Any]:
        """Only a load asks for this."""
        self.contents.open(for_edit=True)
        return self._chunks()

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return self.contents.part(index.offset)

    def _chunks(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return [
            ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
            for offsets, sizes, _ in self.contents.boxes()
        ]


def presented(
    param: Tensor,
    key: str,
    array: Tensor,
    weight: Tensor,
    order: _formats.Order,
    shard: tuple[int, int] | None,
    note_edit: Callable[[Contents], object] | None,
) -> Tensor:
    offsets = _blocks.offsets_of(param)
    if array.dtype != torch.int16:
        weight = weight.new_empty(()).expand(weight.shape)
    contents = Contents(key, array, weight, order, shard, param.shape, offsets, note_edit)
    return _tensors.like_param(param, StoredArray(contents))


def presented_blocks(
    key: str, array: Tensor, form: BlockArray, note_edit: Callable[[Contents], object]
) -> Tensor:
    like, offsets = array.new_empty(()).expand(form.shape), [0] * len(form.shape)
    return StoredArray(
        Contents(key, array, like, form.order, form.shard, form.shape, offsets, note_edit)
    )
