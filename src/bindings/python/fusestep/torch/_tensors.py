# SPDX-License-Identifier: Apache-2.0
"""Turns PyTorch's many kinds of tensor into plain memory that the library can use."""

import sys
from collections.abc import Mapping, Sequence
from types import EllipsisType
from typing import Any, TypeGuard, cast

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from .. import Error, _native

PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, type(None)})
WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_COLUMNS = 509
_CPU = torch.device("cpu")


def _is_instance(tensor: Tensor, module: str, name: str) -> bool:
    # No such tensor exists before its module is imported, and importing those is slow.
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(tensor, kind)


def is_dtensor(tensor: Tensor) -> TypeGuard[Any]:
    return type(tensor) not in PLAIN_TYPES and _is_instance(
        tensor, "torch.distributed.tensor", "DTensor"
    )


def local(tensor: Any) -> Tensor:
    """The tensor that holds this process's elements, once any pending collective has ended."""
    if type(tensor) in PLAIN_TYPES:
        return cast(Tensor, tensor)
    if is_dtensor(tensor):
        tensor = tensor._local_tensor
    if _is_instance(tensor, "torch.distributed._functional_collectives", "AsyncCollectiveTensor"):
        tensor = tensor.wait()
    return cast(Tensor, tensor)


def like_param(param: Tensor, part: Tensor) -> Tensor:
    """The reverse of `local`, for an array of the parameter's local shape."""
    if not is_dtensor(param):
        return part
    stand_in = torch.empty((), dtype=part.dtype, device=param.device).expand(part.shape)
    whole: Any = type(param).from_local(
        stand_in, param.device_mesh, param.placements, shape=param.shape, stride=param.stride()
    )
    whole._local_tensor = part  # from_local would hold a view of it
    return cast(Tensor, whole)


class Forms:
    """Tensors' shapes, strides, types, devices and lazy flags. PyTorch's compiler compares these
    several times as fast as Python could."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._count = len(tensors)
        self._guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)

    def match(self, tensors: Sequence[object]) -> bool:
        return len(tensors) == self._count and bool(self._guards.check(*tensors))


def is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or (
        torch.empty_like(tensor, device="meta").stride() == tensor.stride()
    )


def is_lazy(tensor: Tensor) -> bool:
    """Whether its memory holds something other than its values."""
    return tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor()


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and not is_lazy(tensor)


def is_plain_real(tensor: Tensor) -> bool:
    return is_plain(tensor) and tensor.is_floating_point() and tensor.element_size() > 1


def dequantized(tensor: Tensor) -> Tensor:
    """The values of another library's subclass, such as torchao's 8-bit moments."""
    if type(tensor) in PLAIN_TYPES:
        return tensor
    has_own_way = type(tensor).dequantize is not Tensor.dequantize
    values = tensor.dequantize() if has_own_way else tensor.detach()
    return (
        torch.empty(values.shape, dtype=values.dtype, device=values.device)
        .copy_(values)
        .as_subclass(Tensor)
    )


def checksum(tensor: Tensor) -> Tensor:
    """Returns a checksum of a tensor's bits, without waiting for a GPU."""
    real = as_real(tensor.resolve_conj().resolve_neg())
    words = real.reshape(-1).contiguous().view(WORDS[real.element_size()])
    whole = words.numel() // _COLUMNS * _COLUMNS
    sums = words[:whole].view(-1, _COLUMNS).sum(0, dtype=words.dtype)
    sums[: words.numel() - whole] += words[whole:]
    return sums


def can_take_memory(tensor: Any) -> TypeGuard[Tensor]:
    """Whether assigning to its `data` would change nothing but where its values are."""
    return type(tensor) is Tensor and not (
        tensor.requires_grad or tensor.is_inference() or is_lazy(tensor)
    )


def repeats_elements(tensor: Tensor) -> bool:
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return any(size > 1 and stride == 0 for size, stride in axes)


def is_laid_out_as(tensor: Tensor, like: Tensor, dtype: torch.dtype) -> bool:
    """Whether it is aligned, has type `dtype`, and has the element order of `like`."""
    if tensor.dtype != dtype or is_lazy(tensor):
        return False
    axes = zip(like.shape, like.stride(), tensor.stride(), strict=True)
    return is_aligned(tensor) and all(size == 1 or ours == theirs for size, ours, theirs in axes)


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def drop_padding(param: Tensor) -> None:
    """PyTorch may leave an uneven shard as a slice of a padded buffer, which is not dense."""
    if is_dtensor(param):
        shard = local(param)
        if not is_dense(shard):
            shard.data = shard.detach().contiguous()


def is_aligned(tensor: Tensor) -> bool:
    return tensor.data_ptr() % tensor.element_size() == 0


def align(param: Tensor) -> None:
    """Weights that are mapped from a safetensors file may start at any byte."""
    weight = local(param)
    if weight.layout == torch.strided and not is_aligned(weight):
        weight.data = weight.detach().clone()


def is_sharded(param: Tensor) -> bool:
    return is_dtensor(param) and any(
        not placement.is_replicate() and param.device_mesh.size(axis) > 1
        for axis, placement in enumerate(param.placements)
    )


_GPU_TYPE = "xpu" if _native.gpu == "sycl" else "cuda"
_TORCH_GPU = "sycl" if _GPU_TYPE == "xpu" else "hip" if torch.version.hip else "cuda"


def is_served(device: torch.device) -> bool:
    return device.type == "cpu" or (device.type == _GPU_TYPE and _native.gpu == _TORCH_GPU)


def exported(name: str, tensor: Tensor) -> Tensor:
    """An alias of the local elements that DLPack takes."""
    tensor = local(tensor)
    if not is_served(tensor.device):
        served = f"the CPU and {_native.gpu} GPUs" if _native.gpu else "the CPU"
        raise Error(
            f"{name} is on {tensor.device}, and this build of FuseStep serves {served} only; "
            "move it there, or install FuseStep with a Kokkos for that device"
        )
    if tensor.layout != torch.strided:
        raise Error(
            f"{name} is sparse, expected a dense tensor; create its module with sparse=False, "
            "or give that parameter to torch.optim.SparseAdam"
        )
    return tensor.detach()


def stream_of(device: torch.device) -> int | None:
    """Returns the handle of PyTorch's current stream on the device, or None for the CPU."""
    if device.type == "cpu":
        return None
    if device.type == "xpu":
        return int(torch.xpu.current_stream(device).sycl_queue)
    return int(torch.cuda.current_stream(device).cuda_stream)


def is_capturing(device: torch.device) -> bool:
    """Whether a graph is being captured on the device's current stream."""
    if device == _CPU:  # quicker than asking for its type, which makes a string
        return False
    module = torch.get_device_module(device)
    with module.device(device):
        return bool(getattr(module, "is_current_stream_capturing", bool)())


def conformed_gradient(name: str, param: Tensor, like: Tensor, dtype: torch.dtype) -> Tensor | None:
    """The parameter's gradient as plain real numbers, in the element order of `like`."""
    gradient: Any = param.grad
    if gradient is None:
        return None
    if is_dtensor(gradient) and is_dtensor(param) and gradient.placements != param.placements:
        gradient = gradient.redistribute(placements=param.placements)
    plain = exported(f'tensor "{name}": the gradient', gradient)
    if plain.shape != like.shape:  # which a copy would broadcast
        raise Error(
            f'tensor "{name}": the gradient has shape {tuple(plain.shape)}, expected '
            f"{tuple(like.shape)}"
        )
    is_usable = plain.device == like.device and is_laid_out_as(plain, like, dtype)
    if not is_usable or plain.data_ptr() == like.data_ptr():
        plain = torch.empty_like(like, dtype=dtype).copy_(plain)
    return as_real(plain)


def _for_each_cell(key: str, array: Tensor, param: Tensor) -> Tensor:
    """Returns a view of a bound or a factor in the parameter's local shape."""
    weight = local(param)
    try:
        return local(array).detach().expand(weight.shape)
    except (AttributeError, RuntimeError):
        found = f"of shape {tuple(array.shape)}" if torch.is_tensor(array) else repr(array)
        raise Error(
            f"{key} is {found}, expected a tensor that broadcasts to {tuple(weight.shape)}"
        ) from None


def changed_limits(
    former: Mapping[str, Tensor], given: Mapping[str, Tensor | EllipsisType | None], param: Tensor
) -> dict[str, Tensor]:
    """None removes a limit, and an ellipsis keeps it."""
    limits = dict(former)
    for key, array in given.items():
        if array is None:
            limits.pop(key, None)
        elif array is not ...:
            limits[key] = _for_each_cell(key, array, param)
    return limits
