# SPDX-License-Identifier: Apache-2.0
"""DeepSpeed's stateless kernels, for callers that own their moments."""

import threading
from collections.abc import Callable, Sequence
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from .. import Error, _native
from . import _graphs, _tensors


class _Workspaces(threading.local):
    """The memory for a step's tables, for each stream. It comes from PyTorch's allocator, which
    knows when a stream has finished with it, and keeps it alive for a graph."""

    def __init__(self) -> None:
        self.tensors: dict[tuple[torch.device, int | None], Tensor] = {}

    def reserve(self, device: torch.device, stream: int | None, size: int) -> Tensor:
        if _tensors.is_capturing(device):  # a graph may run on any stream, so it gets its own
            return torch.empty(size, dtype=torch.uint8, device=device)
        key = device, stream
        if key not in self.tensors or len(self.tensors[key]) < size:
            self.tensors[key] = torch.empty(size, dtype=torch.uint8, device=device)
        return self.tensors[key]


_workspaces = _Workspaces()


def _listed(row: int, index: int, tensor: Tensor) -> Tensor:
    """Returns a tensor's plain memory. Only a gradient (row 0) may be copied, as it is only
    read."""
    name = f"tensor_lists[{row}][{index}]"
    plain = _tensors.exported(name, tensor)
    if not _tensors.is_lazy(plain):
        return plain
    if row > 0:
        raise Error(f"{name} is a lazy view, whose memory does not hold its values; pass a clone")
    return torch.empty_like(plain).copy_(plain)


def _call(
    function: Callable[..., None],
    chunk_size: int,
    noop_flag: Tensor | None,
    tensor_lists: Sequence[Sequence[Tensor]],
    *settings: float,
) -> None:
    lists = [
        [_listed(row, k, tensor) for k, tensor in enumerate(tensors)]
        for row, tensors in enumerate(tensor_lists)
    ]
    device = next((tensor.device for tensors in lists for tensor in tensors), torch.device("cpu"))
    # DeepSpeed's own callers may pass an empty tensor for "no flag".
    flag = noop_flag if noop_flag is not None and noop_flag.numel() else None
    if flag is not None and flag.device != device:
        if _tensors.is_capturing(device):
            _graphs.refuse(f"a noop_flag on {flag.device}", f"keep it on {device}")
        flag = flag.to(device)
    stream = _tensors.stream_of(device)
    held = []

    def reserve(size: int) -> int:
        held.append(_workspaces.reserve(device, stream, size))
        return held[-1].data_ptr()

    function(stream, reserve, chunk_size, flag, lists, *settings)
    increment_version([tensor for tensors in tensor_lists[1:] for tensor in tensors])


def _check_numbers(*settings: object) -> None:
    """Refuses a tensor as a setting during a capture, since reading it would wait for the GPU."""
    for setting in settings:
        if isinstance(setting, Tensor) and _tensors.is_capturing(setting.device):
            _graphs.refuse("a tensor as a setting", "give a number, which the graph keeps")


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
    """Takes one Adam step, as DeepSpeed's function does.

    `tensor_lists` is [gradients, weights, first moments, second moments]. `step` counts from 1.
    `mode` is 0 for L2 and 1 for decoupled weight decay. If `noop_flag` is not 0, nothing changes.
    """
    _check_numbers(lr, beta1, beta2, epsilon, step, weight_decay)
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
    """Takes one Lion step, as DeepSpeed's function does.

    `tensor_lists` is [gradients, weights, moments]. If `noop_flag` is not 0, nothing changes.
    """
    _check_numbers(lr, beta1, beta2, step, weight_decay)
    numbers = map(float, (lr, beta1, beta2))
    arguments = chunk_size, noop_flag, tensor_lists
    _call(_native.multi_tensor_lion, *arguments, *numbers, int(step), float(weight_decay))


class _Builder:
    """DeepSpeed's op builder. There is nothing left to compile."""

    def is_compatible(self, verbose: bool = False) -> bool:
        """Always returns True, since the kernels are already compiled."""
        return True


class FusedAdamBuilder(_Builder):
    """Replaces DeepSpeed's op builder of this name."""

    NAME = "fused_adam"

    def load(self, verbose: bool = False) -> SimpleNamespace:
        """Returns an object that has `multi_tensor_adam`. Nothing is compiled."""
        return SimpleNamespace(multi_tensor_adam=multi_tensor_adam)


class FusedLionBuilder(_Builder):
    """Replaces DeepSpeed's op builder of this name."""

    NAME = "fused_lion"

    def load(self, verbose: bool = False) -> SimpleNamespace:
        """Returns an object that has `multi_tensor_lion`. Nothing is compiled."""
        return SimpleNamespace(multi_tensor_lion=multi_tensor_lion)
