# SPDX-License-Identifier: Apache-2.0
"""The drop-in for Muon, which gives vectors to AdamW."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, TypeAlias, Unpack, get_args

from torch import Tensor
from torch.optim.optimizer import ParamsT

from .. import Adam, Error, Muon, Rule
from .._checkpoint import Value
from .._rules import Products
from .._settings import Matrices
from . import _groups
from ._base import FusedOptimizer, Options
from ._block_arrays import is_matrix
from ._groups import ParamGroup, Settings, flag
from ._tracking import collective

_BY_AXES = "by_axes"
"""The `use_muon` of a group from the first release, where (1, 1, 64) has Muon's state."""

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
    """Muon for real matrices, with the arguments of `torch.optim.Muon`, and AdamW for other
    tensors. A group with `use_muon=False` gets AdamW throughout. `matrices` says whether three axes
    are a stack or a filter, and `products` chooses the precision of the iteration."""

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
        products: Products = "automatic",
        matrices: Matrices | None = None,
        **options: Unpack[Options],
    ) -> None:
        defaults: ParamGroup = {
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
        # These keys are added only if set. _state_dict.complete_group says why.
        defaults |= {} if products == "automatic" else {"products": products}
        defaults |= {} if matrices is None else {"matrices": matrices}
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
            products=group.get("products", "automatic"),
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
        if settings.use_muon == _BY_AXES:
            return int(param.ndim < 2 or param.is_complex())
        if settings.use_muon and param.is_complex():
            raise Error("a group with use_muon=True has a complex tensor, expected real ones")
        if settings.use_muon is None:
            return int(not is_matrix(param))
        return int(not settings.use_muon)

    def _need_of_whole_tensors(self) -> str:
        return "Muon"

    def _note_on(self, group: ParamGroup) -> int:
        return get_args(Products).index(group.get("products", "automatic"))

    def _take_note(self, group: ParamGroup, params: list[Tensor], note: int | None) -> None:
        products = "full" if note is None else get_args(Products)[note]
        if products != group.get("products", "automatic"):
            group["products"] = products
        if note is not None:
            return
        if any(param.ndim == 3 for param in params) and group.get("matrices") is None:
            group["matrices"] = "filter"
        _give_disguised_vectors_to_muon(group, params)

    def _regroups_for(self, values: Mapping[str, Value]) -> bool:
        saved = json.loads(str(values.get("param_groups", "[]")))
        changes = [
            _give_disguised_vectors_to_muon(ours, ours["params"])
            for ours, its in zip(self.param_groups, saved, strict=False)
            if "notes" not in values or its.get("use_muon") == _BY_AXES
        ]
        return any(changes)


def _give_disguised_vectors_to_muon(group: ParamGroup, params: list[Tensor]) -> bool:
    has_one = any(p.ndim > 2 and not p.is_complex() and not is_matrix(p) for p in params)
    if changes := has_one and group.get("use_muon") is None:
        group["use_muon"] = _BY_AXES
    return changes
