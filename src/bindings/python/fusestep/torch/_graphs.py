# SPDX-License-Identifier: Apache-2.0
"""What a step may rely on while PyTorch captures it in a graph."""

from collections.abc import Iterable
from typing import NoReturn

import torch
from torch import Tensor

from .. import Error
from ._groups import ParamGroup

STEP_FIRST = "call step() before the capture, with the gradients that the graph will have"
_NUMBERS = (
    *("betas", "eps", "weight_decay", "momentum", "dampening"),
    *("ns_coefficients", "adamw_betas", "adamw_eps", "lower_bound", "upper_bound"),
)


def refuse(what: str, remedy: str) -> NoReturn:
    raise Error(f"a graph is being captured, and cannot hold {what}; {remedy}")


def is_device_rate(rate: object, device: torch.device) -> bool:
    """Whether the kernels can read this learning rate."""
    return (
        isinstance(rate, Tensor)
        and rate.device == device
        and rate.dtype in (torch.float32, torch.float64)
        and rate.numel() == 1
    )


def _holds_tensor(value: object) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_holds_tensor, value))
    return torch.is_tensor(value)


def tensor_keys(group: ParamGroup) -> list[str]:
    """The settings other than `lr` that hold a tensor, which a graph cannot read."""
    return [key for key in _NUMBERS if _holds_tensor(group.get(key))]


def check_group(index: int, group: ParamGroup, device: torch.device) -> None:
    """A replay would miss any later change of a setting that the host reads."""
    if not is_device_rate(group["lr"], device) and (
        torch.is_tensor(group["lr"]) or "initial_lr" in group  # which a scheduler has set
    ):
        refuse(
            f"the changing lr of group {index}", f"make it a float32 or float64 tensor on {device}"
        )
    for key in tensor_keys(group):
        refuse(f"a tensor as {key} of group {index}", "give a number, which the graph keeps")
    if "max_momentum" in group:  # OneCycleLR and CyclicLR
        refuse(f"the cycling momentum of group {index}", "pass cycle_momentum=False")


def check_scaling(
    scales: Iterable[object], has_scaler: bool, accumulates: bool, device: torch.device
) -> None:
    tensors = [scale for scale in scales if isinstance(scale, Tensor)]
    if accumulates and (tensors or has_scaler):
        refuse("accumulation with a loss scale, which the host reads", "step outside the graph")
    for tensor in tensors:
        if tensor.device != device:
            refuse(f"a loss scale on {tensor.device}", f"keep it on {device}")
