# SPDX-License-Identifier: Apache-2.0
"""The drop-in for Paddle's LAMB: its arguments, and how those map to the library's settings."""

import pickle
from collections.abc import Callable
from typing import Any, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from .. import Accumulation, Error, Lamb, Rule, Sharding
from . import _groups, _stacks
from ._base import FusedOptimizer, Options
from ._groups import ParamGroup
from ._tracking import collective

_LOST_IN_PICKLING = "lost in pickling"


class DistributedFusedLamb(FusedOptimizer):
    """Sharded LAMB, with the options of Paddle's class. A step that is not finite is skipped.

    Its groups have PyTorch's keys (`lr`, `betas`, `eps`, `weight_decay`), which schedulers expect.
    """

    _attributes = ("_excluded", "_norm_of_master", "_accumulation", "_sharding")

    @collective
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        lamb_weight_decay: float | None = 0.01,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-6,
        exclude_from_weight_decay_fn: Callable[[Tensor], bool] | None = None,
        clip_after_allreduce: bool = True,
        is_grad_scaled_by_nranks: bool = True,
        alignment: int | None = 128,
        use_master_param_norm: bool = True,
        gradient_accumulation_steps: int = 1,
        use_master_acc_grad: bool = True,
        nproc_per_node: int | None = None,
        use_hierarchical_allreduce: bool = False,
        **options: Unpack[Options],
    ) -> None:
        if alignment is not None and alignment > 0 and alignment.bit_count() != 1:
            raise ValueError(f"alignment is {alignment}, expected a power of two")
        self.exclude_from_weight_decay_fn = exclude_from_weight_decay_fn
        self._excluded: dict[Tensor, bool] = {}
        self._norm_of_master = bool(use_master_param_norm)
        self._accumulation = Accumulation(
            calls=gradient_accumulation_steps, in_gradient_type=not use_master_acc_grad
        )
        self._sharding: dict[str, Any] = {
            "reduction": "sum" if is_grad_scaled_by_nranks else "mean",
            "clip_before_reduction": not clip_after_allreduce,
            "ranks_per_node": nproc_per_node or 0,
        }
        defaults = {
            "lr": lr,
            "betas": (beta1, beta2),
            "eps": epsilon,
            "weight_decay": lamb_weight_decay or 0.0,
        }
        super().__init__(params, defaults, **options)

    def _check_new_group(self, group: ParamGroup) -> None:
        """A group may also give its settings under the constructor's names."""
        for name, key in ("lamb_weight_decay", "weight_decay"), ("epsilon", "eps"):
            if name in group:
                group[key] = group.pop(name)
        if "beta1" in group or "beta2" in group:
            beta1, beta2 = self.defaults["betas"]
            group["betas"] = group.pop("beta1", beta1), group.pop("beta2", beta2)
        super()._check_new_group(group)
        for param in group["params"]:
            self._decays(param)

    def _rules(self, group: ParamGroup, lr: float) -> tuple[Rule, ...]:
        _groups.require(group, "decoupled_weight_decay", True, "LAMB")
        _groups.require(group, "amsgrad", False, "LAMB")
        beta1, beta2 = group["betas"]
        rule = Lamb(
            lr=lr,
            beta1=float(beta1),
            beta2=float(beta2),
            eps=float(group["eps"]),
            weight_decay=float(group["weight_decay"]),
            bias_correction=bool(group.get("bias_correction", True)),
            norm_of_master=self._norm_of_master,
        )
        return (rule,)

    def _decays(self, param: Tensor) -> bool:
        if param not in self._excluded:
            exclude = self.exclude_from_weight_decay_fn
            if isinstance(exclude, str):
                raise Error(
                    f"exclude_from_weight_decay_fn is {exclude!r}, expected a function; set that "
                    "attribute before adding parameters"
                )
            self._excluded[param] = exclude is not None and bool(exclude(param))
        return not self._excluded[param]

    def _options(self) -> dict[str, Any]:
        options = super()._options() | {"skip_non_finite": True, "accumulation": self._accumulation}
        if self._comm is not None:
            sharding = dict(self._sharding)
            sharding["clip_before_reduction"] &= self.max_grad_norm is not None
            options["sharding"] = Sharding(self._comm, overlap=bool(self._overlap), **sharding)
        elif (ranks := _stacks.world_size()) > 1:
            raise Error(
                f"torch.distributed has {ranks} ranks, but comm=None means "
                "one process. Pass their process group. Under DistributedDataParallel, which has "
                "reduced the gradients, also pass is_grad_scaled_by_nranks=False"
            )
        return options

    def _accumulates(self) -> bool:
        return self._accumulation.calls > 1 or super()._accumulates()

    def _need_of_whole_tensors(self) -> str:
        return "LAMB's trust ratio"

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_sharding" in state:  # load_state_dict passes only the state and the groups
            state["_sharding"].pop("hierarchical", None)  # the pickles of 0.1 and 0.2 have it
        super().__setstate__(state)

    def __getstate__(self) -> dict[str, Any]:
        exclude: object = self.exclude_from_weight_decay_fn
        try:
            pickle.dumps(exclude)
        except (AttributeError, pickle.PicklingError):  # a lambda; `_excluded` keeps its results
            exclude = _LOST_IN_PICKLING
        return super().__getstate__() | {"exclude_from_weight_decay_fn": exclude}
