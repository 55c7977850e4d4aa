# SPDX-License-Identifier: Apache-2.0
"""The drop-ins for Lion and SGD, and how their arguments map to the library's settings."""

from typing import Any, ClassVar, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from .. import Lion, Rule, Sgd
from . import _groups
from ._base import FusedOptimizer, Options
from ._groups import ParamGroup, flag
from ._tracking import collective


class FusedLion(FusedOptimizer):
    """Lion, with the arguments of DeepSpeed's class."""

    @collective
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(
            params,
            {"lr": lr, "betas": betas, "weight_decay": weight_decay},
            set_grad_none=set_grad_none,
            **options,
        )

    def _rules(self, group: ParamGroup, lr: float) -> tuple[Rule, ...]:
        _groups.require(group, "decoupled_weight_decay", True, "Lion")
        beta1, beta2 = map(float, group["betas"])
        return (Lion(lr=lr, beta1=beta1, beta2=beta2, weight_decay=float(group["weight_decay"])),)


class FusedSGD(FusedOptimizer):
    """SGD, with the arguments of `torch.optim.SGD`."""

    _words: ClassVar = {"first_moment": "momentum_buffer"}

    @collective
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float | Tensor = 0.0,
        nesterov: bool = False,
        **options: Unpack[Options],
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError(
                f"Nesterov momentum requires a momentum and zero dampening, and they are "
                f"{momentum} and {dampening}"
            )
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
        }
        super().__init__(params, defaults, **options)

    def _rules(self, group: ParamGroup, lr: float) -> tuple[Rule, ...]:
        _groups.require(group, "decoupled_weight_decay", False, "SGD")
        numbers = {key: float(group[key]) for key in ("momentum", "dampening", "weight_decay")}
        return (Sgd(lr=lr, nesterov=flag("nesterov", group["nesterov"]), **numbers),)
