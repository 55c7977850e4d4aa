# SPDX-License-Identifier: Apache-2.0
"""SOAP's arrays that belong to the blocks of a matrix, and so have shapes of their own."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import _formats

BLOCK_KEYS = ("row_basis", "row_factor", "column_basis", "column_factor", "gradient_size")


def is_matrix(param: Tensor) -> bool:
    """A tensor such as (1, 1, 64) is a vector in disguise."""
    return not param.is_complex() and (param.ndim == 2 or sum(n > 1 for n in param.shape) >= 2)


@dataclass(frozen=True)
class BlockArray:
    shape: torch.Size
    order: _formats.Order
    dtype: torch.dtype
    shard: tuple[int, int]
    """The elements that this rank holds. If the parameter is cut, they are stored flat."""

    def new(self, is_whole: bool, device: torch.device | str) -> Tensor:
        count = self.shape.numel() if is_whole else self.shard[1] - self.shard[0]
        flat = torch.empty(count, dtype=self.dtype, device=device)
        return _formats.in_order(flat, self.shape, self.order).detach() if is_whole else flat

    def stored(self, array: Tensor, is_whole: bool, device: torch.device | str) -> Tensor:
        """Returns a copy of an array that `fits`."""
        if not is_whole and array.ndim > 1:
            array = array.permute(self.order).flatten()[slice(*self.shard)]
        return self.new(is_whole, device).copy_(array)

    def fits(self, array: Any, is_cut: bool) -> bool:
        shapes = [self.shape, *[(self.shard[1] - self.shard[0],)] * is_cut]
        return torch.is_tensor(array) and array.is_floating_point() and array.shape in shapes
