# SPDX-License-Identifier: Apache-2.0
"""Works with `torch.amp.GradScaler` through its private members, as it offers no public way."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState

from .. import Error, Report


def scale_and_overflow(scaler: Any, optimizer: object) -> tuple[Tensor | None, Tensor | None]:
    """What `scaler.step(optimizer)` would hand over, for Apex's `step(grad_scaler=scaler)`."""
    record = scaler._per_optimizer_states[id(optimizer)]
    if record["stage"] is OptState.STEPPED:
        raise RuntimeError("step() was called twice; call the scaler's update() after each")
    is_scaled = record["stage"] is OptState.READY
    if is_scaled:
        scaler._check_inf_per_device(optimizer)
    record["stage"] = OptState.STEPPED
    scale = scaler._get_scale_async()
    flags = [flag.to(scale.device) for flag in record["found_inf_per_device"].values()]
    return scale if is_scaled else None, torch.stack(flags).sum() if flags else None


def calling_scaler(optimizer: object) -> GradScaler:
    """The scaler whose `step` is under way.

    It gives the optimizer a copy of its overflow flag, so the flag itself, which `update` reads,
    can be reached only through the call stack. Asking for the scaler as an argument is deprecated.
    """
    frame = inspect.currentframe()
    while frame is not None:
        for value in frame.f_locals.values():
            if issubclass(type(value), GradScaler) and id(optimizer) in value._per_optimizer_states:
                return value  # type: ignore[no-any-return]
        frame = frame.f_back
    raise Error(
        "the optimizer has found_inf, but no GradScaler has called step, so none could learn of an "
        "overflow on another rank or in an earlier call; pass step(grad_scaler=scaler), or use "
        "set_loss_scale"
    )


def tell_outcome(scaler: Any, optimizer: object, report: Report) -> None:
    """Replaces the scaler's own finding by the outcome for all ranks and the whole window."""
    records = scaler._per_optimizer_states
    scale = scaler._get_scale_async()
    flag = torch.full_like(scale, report.outcome == "skipped")
    records[id(optimizer)]["found_inf_per_device"] = {scale.device: flag}
    # A window has one scale, so the next `update` must not count towards a growth.
    if report.outcome == "accumulating" and not any("held" in other for other in records.values()):
        records[id(optimizer)]["held"] = True
        scaler._growth_tracker -= 1
