# SPDX-License-Identifier: Apache-2.0
"""A sharded DTensor's local elements, as a block of the whole tensor."""

from typing import Any, NamedTuple

from .. import Error, Piece
from . import _tensors


class Block(NamedTuple):
    piece: Piece
    number: int
    """Identifies the block. Ranks that hold the same block have the same number."""
    total: int
    """How many blocks the tensor has."""


def block_of(name: str, param: Any, ranks: int) -> Block:
    """`ranks` is the size of `comm`, which may hold several copies of the mesh."""
    mesh, placements = param.device_mesh, param.placements
    if ranks % mesh.size() != 0 or any(placement.is_partial() for placement in placements):
        raise Error(
            f'tensor "{name}" is a DTensor placed as {placements} on a mesh of shape '
            f"{tuple(mesh.shape)}, expected Shard or Replicate over the {ranks} ranks of comm; "
            "redistribute it, or update each shard on its own with comm=None"
        )
    number, total = 0, 1
    for axis, placement in enumerate(placements):
        if not placement.is_replicate():
            number = number * mesh.size(axis) + mesh.get_local_rank(axis)
            total *= mesh.size(axis)
    return Block(Piece(tuple(param.shape), offsets=offsets_of(param)), number, total)


def offsets_of(param: Any) -> list[int]:
    """Where a parameter's local elements start."""
    # For an empty block, PyTorch's offsets may lie outside the tensor.
    if not _tensors.is_dtensor(param) or param._local_tensor.numel() == 0:
        return [0] * int(param.ndim)
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    mesh, placements = param.device_mesh, param.placements
    return list(compute_local_shape_and_global_offset(param.shape, mesh, placements)[1])
