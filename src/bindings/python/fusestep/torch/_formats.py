# SPDX-License-Identifier: Apache-2.0
"""The forms in which `optimizer.state` stores an array, and their values.

Floating-point numbers stand for themselves. int16 is a master's remainder. uint8 is a flat array of
8-bit codes, followed by their scales. docs/pytorch-state.md describes them for users.
"""

from typing import Any, TypeAlias

import torch
from torch import Tensor

from .. import _native
from . import _tensors

MASTER_KEY = "master_param"
"""The same key as in TransformerEngine."""
ORDER_KEY = "code_order"
"""The Order of an entry's codes, unless that is row-major."""
SHARD_KEY = "shard"
"""The first and the end of the elements that this rank holds, in the order of their memory."""

Order: TypeAlias = tuple[int, ...]
"""A dense tensor's axes, from the slowest to the fastest. It is empty for a row-major one."""


def state_type(dtype: torch.dtype) -> torch.dtype:
    return _WIDENED.get(dtype, dtype)


_WIDENED = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.complex32: torch.complex64,
}


def order_of(weight: Tensor) -> Order:
    if not _tensors.is_dense(weight):
        weight = torch.empty_like(weight, device="meta")
    if weight.is_contiguous():
        return ()
    return tuple(sorted(range(weight.ndim), key=weight.stride, reverse=True))


def flat(array: Tensor) -> Tensor:
    """A tensor's real numbers, in the order of their memory. They are a copy if it has gaps."""
    real = _tensors.as_real(array if _tensors.is_dense(array) else array.clone())
    return real.as_strided((real.numel(),), (1,))


def in_order(numbers: Tensor, shape: torch.Size, order: Order) -> Tensor:
    """Views a flat array as a tensor."""
    axes = order or range(len(shape))
    return numbers.view([shape[axis] for axis in axes]).permute(
        sorted(range(len(shape)), key=axes.__getitem__)
    )


def coded_bytes(count: int) -> int:
    return (count + 15) // 16 * 17


def _convert(key: str, codes: Tensor, values: Tensor, encodes: bool) -> None:
    is_signed = not key.endswith("_sq")
    _native.convert_moment(codes.data_ptr(), values.data_ptr(), len(values), is_signed, encodes)


def widened(key: str, array: Tensor, weight: Tensor) -> Tensor:
    """Returns a stored array's values. `weight` has the same real elements."""
    if array.dtype == torch.uint8:
        values = torch.empty(weight.numel(), dtype=torch.float32, device="cpu")
        _convert(key, array.cpu().contiguous(), values, False)
        return values.to(array.device)
    if array.dtype == torch.int16:
        plain = weight.to(array.device, torch.float32)
        joined = (plain.view(torch.int32) + array).view(torch.float32)
        # A remainder may be left under a weight that was set to zero or infinity.
        return torch.where((joined - plain).isfinite(), joined, plain)
    return array.to(state_type(array.dtype))


def narrow(key: str, values: Tensor, weight: Tensor, target: Tensor) -> None:
    """Stores values in `target`. All three are flat."""
    if target.dtype == torch.uint8:
        codes = torch.empty_like(target, device="cpu")
        _convert(key, codes, values.to("cpu", torch.float32).contiguous(), True)
        target.copy_(codes)
    elif target.dtype == torch.int16 and values.dtype != torch.int16:
        bits = values.float().view(torch.int32)
        # A weight that was rounded to even may lie further down than a remainder reaches.
        target.copy_(bits - (bits - weight.float().view(torch.int32) == 0x8000).int())
    else:
        target.copy_(values)


def values_of(weight: Tensor, key: str, array: Tensor, order: Order) -> Tensor:
    """Like `widened`, for a whole array. The result has the weight's shape, and may be `array`."""
    values = widened(key, array, _tensors.as_real(weight))
    is_flat = array.dtype == torch.uint8
    if weight.is_complex() and not values.is_complex():
        values = torch.view_as_complex(values.view(-1, 2) if is_flat else values.contiguous())
    return in_order(values, weight.shape, order) if is_flat else values


def is_whole(weight: Tensor, key: str, array: Any) -> bool:
    """Whether it is a whole array of state for this weight, in any stored form."""
    if not torch.is_tensor(array) or array.layout != torch.strided:
        return False
    if array.dtype == torch.uint8:
        count = weight.numel() * (1 + weight.is_complex())
        return key != MASTER_KEY and array.shape == (coded_bytes(count),)
    if array.dtype == torch.int16:
        return (key, weight.dtype, weight.shape) == (MASTER_KEY, torch.bfloat16, array.shape)
    if weight.is_complex() and array.dtype == torch.bfloat16:
        return array.shape == (*weight.shape, 2)
    is_alike = array.is_complex() if weight.is_complex() else array.is_floating_point()
    return bool(is_alike and array.shape == weight.shape)


def shows_its_values(weight: Tensor, array: Tensor) -> bool:
    return array.shape == weight.shape and (array.is_floating_point() or array.is_complex())
