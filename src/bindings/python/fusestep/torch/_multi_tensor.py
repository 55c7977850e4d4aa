# SPDX-License-Identifier: Apache-2.0
"""DeepSpeed's stateless kernels, for callers that own their moments."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from .. import _native
from . import _tensors


def _call(
    function: Callable[..., None],
    chunk_size: int,
    noop_flag: Tensor | None,
    tensor_lists: Sequence[Sequence[Tensor]],
    *settings: float,
) -> None:
    lists = [
        [_tensors.exported(f"tensor_lists[{row}][{k}]", tensor) for k, tensor in enumerate(tensors)]
        for row, tensors in enumerate(tensor_lists)
    ]
    device = next((tensor.device for tensors in lists for tensor in tensors), torch.device("cpu"))
    # DeepSpeed's own callers may pass an empty tensor for "no flag".
    flag = noop_flag.to(device) if noop_flag is not None and noop_flag.numel() else None
    function(_tensors.stream_of(device), chunk_size, flag, lists, *settings)
    increment_version([tensor for tensors in tensor_lists[1:] for tensor in tensors])


def multi_tensor_adam(
    chunk_size: int,
    noop_flag: Tensor | None,
    tensor_lists: Sequence[Sequence[Tensor]],
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: int,
    mode: int,
    bias_correction: int,
    weight_decay: float,
) -> None:
    """One step on [gradients, weights, first moments, second moments]. `mode` 1 is AdamW."""
    numbers = map(float, (lr, beta1, beta2, epsilon))
    counts = map(int, (step, mode, bias_correction))
    arguments = chunk_size, noop_flag, tensor_lists
    _call(_native.multi_tensor_adam, *arguments, *numbers, *counts, float(weight_decay))


def multi_tensor_lion(
    chunk_size: int,
    noop_flag: Tensor | None,
    tensor_lists: Sequence[Sequence[Tensor]],
    lr: float,
    beta1: float,
    beta2: float,
    step: int,
    weight_decay: float,
) -> None:
    """One step on [gradients, weights, moments]."""
    numbers = map(float, (lr, beta1, beta2))
    arguments = chunk_size, noop_flag, tensor_lists
    _call(_native.multi_tensor_lion, *arguments, *numbers, int(step), float(weight_decay))


class FusedAdamBuilder:
    """DeepSpeed's op builder. There is nothing left to compile."""

    NAME = "fused_adam"

    def is_compatible(self, verbose: bool = False) -> bool:
        return True

    def load(self, verbose: bool = False) -> SimpleNamespace:
        return SimpleNamespace(multi_tensor_adam=multi_tensor_adam)
