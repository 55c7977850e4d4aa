# SPDX-License-Identifier: Apache-2.0
"""Detects the training stack around an optimizer, such as FSDP or DeepSpeed. None of them
tells the optimizer, so this looks at the call stack and at the parameters."""

import gc
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from .. import Error
from . import _tensors
from ._groups import ParamGroup


def world_size() -> int:
    distributed = torch.distributed
    is_started = distributed.is_available() and distributed.is_initialized()
    return int(distributed.get_world_size()) if is_started else 1


def _sharding_stack(params: Iterable[Tensor]) -> tuple[str, bool, int] | None:
    """The stack that gives this optimizer only a part of the model: its name, whether it flattens
    tensors, and the number of parts."""
    fsdp: Any = sys.modules.get("torch.distributed.fsdp")
    if hasattr(fsdp, "FlatParameter"):
        from torch.distributed.fsdp._common_utils import FSDP_FLATTENED

        if any(
            isinstance(each, fsdp.FlatParameter) or hasattr(each, FSDP_FLATTENED) for each in params
        ):
            return "FSDP1", True, world_size()
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith(("deepspeed.runtime.zero", "deepspeed.runtime.bf16_optimizer")):
            return "DeepSpeed's ZeRO", True, max(2, world_size())  # it steps each group alone
        if module == "torch.distributed.optim.zero_redundancy_optimizer":
            ranks = getattr(frame.f_locals.get("self"), "world_size", 1)
            return "ZeroRedundancyOptimizer", False, ranks
        frame = frame.f_back
    return None


def check_sees_enough(
    params: Iterable[Tensor], needs_whole_tensors: str | None, needs_all_tensors: str | None
) -> None:
    """Refuses a feature that needs whole tensors, or all tensors, under a stack that shards them.
    Each `needs_` argument is that feature's name, or None."""
    if not (needs_whole_tensors or needs_all_tensors) or not (found := _sharding_stack(params)):
        return
    stack, flattens, parts = found
    if needs_whole_tensors and flattens:
        raise Error(
            f"{stack} flattens the parameters, so {needs_whole_tensors} would not see whole "
            "tensors; shard with this optimizer's comm instead"
        )
    if needs_all_tensors and parts > 1:
        raise Error(
            f"{stack} gives this optimizer a part of the model, so {needs_all_tensors} would see "
            "one shard only; leave it out, and let that stack clip and reduce the gradients"
        )


def reshard(groups: Iterable[ParamGroup]) -> None:
    """Frees the whole weights that FSDP2 keeps after a forward pass without a backward one. It
    would go on using them, and show them as the model's parameters. No parameter leads to its
    module."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    if kind and any(_tensors.is_dtensor(param) for group in groups for param in group["params"]):
        for module in [each for each in gc.get_objects() if issubclass(type(each), kind)]:
            module.reshard()
