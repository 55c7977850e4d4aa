# SPDX-License-Identifier: Apache-2.0
"""The tensor lists, and a contender's own copy of one."""

from collections.abc import Sequence

import torch
from torch.nn import Parameter

LR, DECAY, CLIP, AVERAGE_DECAY = 1e-4, 0.01, 1.0, 0.999

_WIDTH = 768
_BLOCK = [1, 1, 3 * _WIDTH, 3, _WIDTH, 1, 1, 1, 4 * _WIDTH, 4, 4 * _WIDTH, 1]
GPT2_SMALL = [rows * _WIDTH for rows in [50257, 1024, *_BLOCK * 12, 1, 1]]
GPT2_MATRICES = [
    (rows * _WIDTH, columns * _WIDTH) for rows, columns in [(3, 1), (1, 1), (4, 1), (1, 4)] * 12
]
SMALL_NETWORK = [4 * 128, 128, *[128 * 128, 128] * 8, 128 * 4, 4]


def _repeated(pattern: torch.Tensor, size: int) -> torch.Tensor:
    values = pattern.new_empty(size)
    for part in torch.split(values, len(pattern)):
        part.copy_(pattern[: len(part)])
    return values


def parameters(
    sizes: Sequence[int], device: str, dtype: torch.dtype = torch.float32, seed: int = 1
) -> list[Parameter]:
    """The same weights at every call, with gradients that follow from `seed`."""
    weights, gradients = (
        (0.02 * torch.randn(1 << 20, generator=torch.Generator().manual_seed(k))).to(device, dtype)
        for k in (0, seed)
    )
    params = [Parameter(_repeated(weights, size)) for size in sizes]
    for param in params:
        param.grad = _repeated(gradients, len(param))
    return params


def gradients_of(params: Sequence[Parameter]) -> list[torch.Tensor]:
    return [param.grad for param in params if param.grad is not None]
