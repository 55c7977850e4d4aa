# SPDX-License-Identifier: Apache-2.0
"""SOAP, with the names that its authors give to the arguments."""

import json
from collections.abc import Mapping
from typing import Any, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from .. import Rule, Soap
from .._checkpoint import Value
from .._settings import Matrices
from . import _groups
from ._base import FusedOptimizer, Options
from ._groups import ParamGroup, flag
from ._tracking import collective


class FusedSOAP(FusedOptimizer):
    """SOAP for real matrices, and AdamW for other tensors. A negative `shampoo_beta` stands for
    `betas[1]`. A matrix with a side above `max_block_size` is cut into blocks. `matrices` says
    whether three axes are a stack or a filter."""

    @collective
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = Soap.lr,
        betas: tuple[float, float] = (Soap.beta1, Soap.beta2),
        shampoo_beta: float | None = -1,
        eps: float = Soap.eps,
        weight_decay: float = Soap.weight_decay,
        precondition_frequency: int = Soap.precondition_frequency,
        *,
        max_block_size: int = Soap.max_block_size,
        kl: bool = False,
        correct_bias: bool = True,
        matrices: Matrices | None = None,
        **options: Unpack[Options],
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "shampoo_beta": shampoo_beta,
            "eps": eps,
            "weight_decay": weight_decay,
            "precondition_frequency": precondition_frequency,
            "max_block_size": max_block_size,
            "kl": kl,
            "correct_bias": correct_bias,
            "matrices": matrices,
        }
        super().__init__(params, defaults, **options)

    def _rules(self, group: ParamGroup, lr: float) -> tuple[Rule, ...]:
        _groups.require(group, "decoupled_weight_decay", True, "SOAP")
        beta1, beta2 = map(float, group["betas"])
        shampoo_beta = -1.0 if group["shampoo_beta"] is None else float(group["shampoo_beta"])
        rule = Soap(
            lr=lr,
            beta1=beta1,
            beta2=beta2,
            eps=float(group["eps"]),
            weight_decay=float(group["weight_decay"]),
            shampoo_beta=beta2 if shampoo_beta < 0 else shampoo_beta,
            precondition_frequency=group["precondition_frequency"],
            max_block_size=group["max_block_size"],
            kl=flag("kl", group["kl"]),
            bias_correction=flag("correct_bias", group["correct_bias"]),
        )
        return (rule,)

    def _need_of_whole_tensors(self) -> str:
        return "SOAP"

    def _regroups_for(self, values: Mapping[str, Value]) -> bool:
        pairs = zip(
            self.param_groups, json.loads(str(values.get("param_groups", "[]"))), strict=False
        )
        unsaid = [
            (ours, its) for ours, its in pairs if its.get("matrices") and not ours["matrices"]
        ]
        for ours, its in unsaid:
            ours["matrices"] = its["matrices"]
        return bool(unsaid)

    def _translate(self, saved: dict[str, Any]) -> dict[str, Any]:
        if any(entry.keys() & {"Q", "Q_L"} for entry in saved["state"].values()):
            raise ValueError(
                "the state is that of another package's SOAP, whose moments lie in bases that "
                "FusedSOAP cannot take; load the weights alone"
            )
        return super()._translate(saved)
