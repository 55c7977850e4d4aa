# SPDX-License-Identifier: Apache-2.0
"""The drop-ins for Lion, SGD and Muon, and how their arguments map to the library's settings."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, TypeAlias, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from .. import Adam, Error, Lion, Muon, Rule, Sgd
from . import _groups
from ._base import FusedOptimizer, Options
from ._groups import ParamGroup, Settings, flag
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


Coefficients: TypeAlias = tuple[float, float, float]


def _coefficients(given: Any) -> list[Coefficients]:
    """Returns `ns_coefficients` as rows, one for each iteration. The last row is repeated."""
    try:
        has_rows = isinstance(given[0], Sequence) or getattr(given[0], "ndim", 0) > 0
        return [(float(a), float(b), float(c)) for a, b, c in (given if has_rows else [given])]
    except (TypeError, ValueError, IndexError):
        raise Error(
            f"ns_coefficients is {given!r}, expected three numbers, or a list of such rows"
        ) from None


class FusedMuon(FusedOptimizer):
    """Muon for real tensors of two or more axes, with the arguments of `torch.optim.Muon`, and
    AdamW for the others. A group with `use_muon=False` gets AdamW throughout."""

    _words: ClassVar = {"first_moment": "momentum"}

    @collective
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients | Sequence[Coefficients] = (Muon.ns_a, Muon.ns_b, Muon.ns_c),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: Literal["original", "match_rms_adamw", "spectral_unclamped"] | None = None,
        *,
        adamw_betas: tuple[float, float] = (0.9, 0.999),
        adamw_eps: float = 1e-8,
        **options: Unpack[Options],
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "adamw_betas": adamw_betas,
            "adamw_eps": adamw_eps,
        }
        super().__init__(params, defaults, **options)

    @collective
    def add_param_group(self, param_group: ParamGroup) -> None:
        """Adds a group of parameters. With `use_muon=False`, the group's `eps` is AdamW's, unless
        the group also has `adamw_eps`."""
        is_dict = isinstance(param_group, dict)
        use_muon = param_group.get("use_muon") if is_dict else None
        uses_eps = use_muon is not None and not use_muon and "adamw_eps" not in param_group
        if uses_eps:
            param_group.setdefault("eps", self.defaults["adamw_eps"])
        super().add_param_group(param_group)
        if uses_eps:
            del param_group["adamw_eps"]

    def _rules(self, group: ParamGroup, lr: float) -> tuple[Rule, ...]:
        _groups.require(group, "decoupled_weight_decay", True, "Muon")
        decay = float(group["weight_decay"])
        *schedule, (a, b, c) = _coefficients(group["ns_coefficients"])
        muon = Muon(
            lr=lr,
            weight_decay=decay,
            momentum=float(group["momentum"]),
            nesterov=flag("nesterov", group["nesterov"]),
            ns_a=a,
            ns_b=b,
            ns_c=c,
            eps=float(group["eps"]),
            ns_steps=group["ns_steps"],
            adjust_lr=group["adjust_lr_fn"] or "original",
            ns_schedule=tuple(schedule),
        )
        beta1, beta2 = map(float, group["betas" if "betas" in group else "adamw_betas"])
        if "max_momentum" in group:  # OneCycleLR and CyclicLR cycle only this key
            beta1 = muon.momentum
        eps, amsgrad = (
            float(group["adamw_eps" if "adamw_eps" in group else "eps"]),
            bool(group.get("amsgrad")),
        )
        adamw = Adam(lr=lr, beta1=beta1, beta2=beta2, eps=eps, weight_decay=decay, amsgrad=amsgrad)
        return muon, adamw

    def _rule_of(self, param: Tensor, settings: Settings) -> int:
        if settings.use_muon and param.is_complex():
            raise Error("a group with use_muon=True has a complex tensor, expected real ones")
        if settings.use_muon is None:
            return int(param.ndim < 2 or param.is_complex())
        return int(not settings.use_muon)

    def _need_of_whole_tensors(self) -> str:
        return "Muon"
