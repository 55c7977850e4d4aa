# SPDX-License-Identifier: Apache-2.0
"""From PyTorch's many kinds of tensor to plain memory on a device that this build serves."""

import sys
from typing import Any, TypeGuard

import torch
from torch import Tensor

from .. import Error, Piece, _native
from .._settings import Communicator

PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, type(None)})


def _is_instance(tensor: Tensor, module: str, name: str) -> bool:
    # No such tensor exists before its module is imported, and importing those is slow.
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(tensor, kind)


def is_dtensor(tensor: Tensor) -> TypeGuard[Any]:
    return _is_instance(tensor, "torch.distributed.tensor", "DTensor")


def local(tensor: Any) -> Tensor:
    """The tensor that holds this process's elements, once any pending collective has ended."""
    if is_dtensor(tensor):
        tensor = tensor._local_tensor
    if _is_instance(tensor, "torch.distributed._functional_collectives", "AsyncCollectiveTensor"):
        tensor = tensor.wait()
    plain: Tensor = tensor
    return plain


def like_param(param: Tensor, part: Tensor) -> Tensor:
    """The reverse of `local`, for an array of the parameter's local shape."""
    if not is_dtensor(param):
        return part
    whole: Tensor = type(param).from_local(
        part, param.device_mesh, param.placements, shape=param.shape, stride=param.stride()
    )
    return whole


def drop_padding(param: Tensor) -> None:
    """PyTorch may leave an uneven shard as a slice of a padded buffer, which is not dense."""
    if is_dtensor(param):
        shard = local(param)
        if torch.empty_like(shard, device="meta").stride() != shard.stride():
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


def piece_of(name: str, param: Any, comm: Communicator) -> Piece:
    """A sharded DTensor's rows, by which the ranks of `comm` can take it as one tensor."""
    mesh, placement = param.device_mesh, param.placements[0]
    if mesh.ndim != 1 or not placement.is_shard(0) or mesh.size() != comm.Get_size():
        raise Error(
            f'tensor "{name}" is a DTensor placed as {param.placements} on a mesh of shape '
            f"{tuple(mesh.shape)}, expected Shard(0) over the {comm.Get_size()} ranks of comm; "
            "redistribute it, or update each shard on its own with comm=None"
        )
    rows = param.shape[0]
    rows_per_rank = -(-rows // mesh.size())
    return Piece(tuple(param.shape), min(rows, mesh.get_local_rank() * rows_per_rank))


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
    """PyTorch's current one there."""
    if device.type == "cpu":
        return None
    if device.type == "xpu":
        return int(torch.xpu.current_stream(device).sycl_queue)
    return int(torch.cuda.current_stream(device).cuda_stream)


def is_capturing(device: torch.device) -> bool:
    """Whether that stream's work goes into a graph."""
    if device.type == "cpu":
        return False
    module = torch.get_device_module(device)
    with module.device(device):
        return bool(getattr(module, "is_current_stream_capturing", bool)())


def conformed_gradient(name: str, param: Tensor, dtype: torch.dtype) -> Tensor | None:
    """The parameter's gradient as a plain tensor in the parameter's element order."""
    gradient: Any = param.grad
    if gradient is None:
        return None
    if is_dtensor(gradient) and is_dtensor(param) and gradient.placements != param.placements:
        gradient = gradient.redistribute(placements=param.placements)
    plain, weight = exported(f'tensor "{name}": the gradient', gradient), local(param)
    if plain.shape != weight.shape or (plain.stride() == weight.stride() and plain.dtype == dtype):
        return plain  # the library refuses a wrong shape, which a copy would broadcast
    return torch.empty_like(weight, dtype=dtype).copy_(plain)
