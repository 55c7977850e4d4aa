# SPDX-License-Identifier: Apache-2.0
"""Adam and AdamW, with the arguments of PyTorch's classes and with those of Apex's."""

from typing import Any, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from .. import Adam as AdamRule
from .. import Rule
from . import _groups
from ._base import FusedOptimizer, MasterWeights, OwnOptions
from ._groups import SHOWN_KEY, ParamGroup, flag
from ._tracking import collective


class _AnyAdam(FusedOptimizer):
    adam_w_mode: bool

    def _decouples(self, group: ParamGroup) -> bool:
        decoupled = group.get("decoupled_weight_decay")
        if decoupled is None:
            decoupled = group.get("adam_w_mode", self.adam_w_mode)
        return flag("adam_w_mode", decoupled)

    def _rules(self, group: ParamGroup, lr: float) -> tuple[Rule, ...]:
        bias_correction = flag("bias_correction", group.get("bias_correction", True))
        beta1, beta2 = group["betas"]
        rule = AdamRule(
            lr=lr,
            beta1=float(beta1),
            beta2=float(beta2),
            eps=float(group["eps"]),
            weight_decay=float(group["weight_decay"]),
            decoupled_decay=self._decouples(group),
            bias_correction=bias_correction,
            amsgrad=flag("amsgrad", group["amsgrad"]),
        )
        return (rule,)

    def _loaded_group(self, own: ParamGroup, given: ParamGroup) -> ParamGroup:
        """A run goes on with the kind of decay that it had."""
        group = super()._loaded_group(own, given)
        # The first release kept this key from the state of PyTorch's Adam, and ignored it.
        was_ignored = SHOWN_KEY in given and "foreach" in given and "bias_correction" in given
        decoupled = None if was_ignored else given.get("decoupled_weight_decay")
        if decoupled not in (None, self._decouples(group)) and group["weight_decay"] != 0:
            group["decoupled_weight_decay"] = decoupled
        return group


class Adam(_AnyAdam):
    """`torch.optim.Adam`, with its arguments, its defaults and its keys in a `state_dict`."""

    adam_w_mode = False
    _counts_in_groups = False
    _attributes = ("capturable",)

    @collective
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **options: Unpack[OwnOptions],
    ) -> None:
        if foreach and not capturable:
            _groups.check_foreach(lr, betas)
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        self.capturable = capturable
        super().__init__(
            params, defaults, foreach=foreach, fused=fused, differentiable=differentiable, **options
        )


class AdamW(Adam):
    """`torch.optim.AdamW`, with its arguments, its defaults and its keys in a `state_dict`."""

    adam_w_mode = True

    @collective
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[OwnOptions],
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            **options,
        )

    def _rules(self, group: ParamGroup, lr: float) -> tuple[Rule, ...]:
        _groups.require(group, "decoupled_weight_decay", True, "AdamW")
        return super()._rules(group, lr)


class FusedAdam(_AnyAdam):
    """Adam and AdamW, with the arguments of Apex's and NVIDIA Cosmos's class. By keyword it also
    takes those of `torch.optim.Adam` and `AdamW`."""

    _attributes = ("adam_w_mode", "capturable")

    @collective
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        capturable: bool = False,
        master_weights: MasterWeights = None,
        set_grad_none: bool = True,
        *,
        decoupled_weight_decay: bool | None = None,
        **options: Any,
    ) -> None:
        if decoupled_weight_decay and not adam_w_mode:
            raise ValueError("decoupled_weight_decay=True contradicts adam_w_mode=False")
        if options.get("foreach") and not capturable:
            _groups.check_foreach(lr, betas)
        self.adam_w_mode = adam_w_mode if decoupled_weight_decay is None else decoupled_weight_decay
        self.capturable = capturable
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
        }
        options["master_weights"], options["set_grad_none"] = master_weights, set_grad_none
        super().__init__(params, defaults, **options)
