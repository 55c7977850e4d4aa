# SPDX-License-Identifier: Apache-2.0
"""The drop-ins: their upstream arguments, and how those map to the library's settings."""

import pickle
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .. import Accumulation, Adam, Error, Lamb, Lion, Sharding
from .._settings import Communicator, Moments, State
from ._base import FusedOptimizer, MasterWeights
from ._state import ParamGroup


class FusedAdam(FusedOptimizer):
    """Adam and AdamW, with the arguments of Apex's and NVIDIA Cosmos's class."""

    _rule_type = Adam
    _attributes = ("adam_w_mode", "capturable")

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
        master_weights: MasterWeights = False,
        set_grad_none: bool = True,
        *,
        moments: Moments = "full",
        max_grad_norm: float | None = None,
        comm: Communicator | None = None,
    ) -> None:
        self.adam_w_mode = adam_w_mode
        self.capturable = capturable
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
        }
        super().__init__(
            params,
            defaults,
            set_grad_none=set_grad_none,
            master_weights=master_weights,
            moments=moments,
            max_grad_norm=max_grad_norm,
            comm=comm,
        )

    def _settings(self, group: ParamGroup) -> tuple[Any, ...]:
        beta1, beta2 = group["betas"]
        return (
            float(group["lr"]),
            float(beta1),
            float(beta2),
            float(group["eps"]),
            float(group["weight_decay"]),
            bool(self.adam_w_mode),
            bool(group["bias_correction"]),
            bool(group["amsgrad"]),
        )

    def _moments(self, group: ParamGroup) -> Mapping[str, State]:
        moments = super()._moments(group)
        return {**moments, "max_exp_avg_sq": "max_second_moment"} if group["amsgrad"] else moments

    def _complete(self, saved: dict[str, Any]) -> None:
        super()._complete(saved)
        if self.capturable:  # Apex's capturable kernels read the step from the device
            device = self._device()
            for group in saved["param_groups"]:
                group["step"] = torch.tensor([group["step"]], device=device).int()


class FusedLion(FusedOptimizer):
    """Lion, with the arguments of DeepSpeed's class."""

    _rule_type = Lion

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
        *,
        master_weights: MasterWeights = False,
        moments: Moments = "full",
        max_grad_norm: float | None = None,
        comm: Communicator | None = None,
    ) -> None:
        super().__init__(
            params,
            {"lr": lr, "betas": betas, "weight_decay": weight_decay},
            set_grad_none=set_grad_none,
            master_weights=master_weights,
            moments=moments,
            max_grad_norm=max_grad_norm,
            comm=comm,
        )

    def _settings(self, group: ParamGroup) -> tuple[Any, ...]:
        beta1, beta2 = group["betas"]
        return float(group["lr"]), float(beta1), float(beta2), float(group["weight_decay"])

    def _moments(self, group: ParamGroup) -> Mapping[str, State]:
        return {"exp_avg": "first_moment"}


_LOST_IN_PICKLING = "lost in pickling"


class DistributedFusedLamb(FusedOptimizer):
    """Sharded LAMB, with the options of Paddle's class. A step that is not finite is skipped.

    Its groups have PyTorch's keys (`lr`, `betas`, `eps`, `weight_decay`), which schedulers expect.
    """

    _rule_type = Lamb
    _attributes = ("_excluded", "_norm_of_master", "_accumulation", "_sharding")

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
        *,
        set_grad_none: bool = True,
        master_weights: MasterWeights = True,
        moments: Moments = "full",
        max_grad_norm: float | None = None,
        comm: Communicator | None = None,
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
            "hierarchical": bool(use_hierarchical_allreduce and nproc_per_node),
        }
        defaults = {
            "lr": lr,
            "betas": (beta1, beta2),
            "eps": epsilon,
            "weight_decay": lamb_weight_decay or 0.0,
        }
        super().__init__(
            params,
            defaults,
            set_grad_none=set_grad_none,
            master_weights=master_weights,
            moments=moments,
            max_grad_norm=max_grad_norm,
            comm=comm,
        )

    def add_param_group(self, param_group: ParamGroup) -> None:
        """A group may also give its settings under the constructor's names."""
        for name, key in ("lamb_weight_decay", "weight_decay"), ("epsilon", "eps"):
            if name in param_group:
                param_group[key] = param_group.pop(name)
        if "beta1" in param_group or "beta2" in param_group:
            beta1, beta2 = self.defaults["betas"]
            param_group["betas"] = param_group.pop("beta1", beta1), param_group.pop("beta2", beta2)
        super().add_param_group(param_group)
        for param in param_group["params"]:
            self._decays(param)

    def _settings(self, group: ParamGroup) -> tuple[Any, ...]:
        beta1, beta2 = group["betas"]
        numbers = group["lr"], beta1, beta2, group["eps"], group["weight_decay"]
        return *map(float, numbers), True, self._norm_of_master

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
        distributed = torch.distributed
        is_started = distributed.is_available() and distributed.is_initialized()
        if self._comm is not None:
            sharding = dict(self._sharding)
            sharding["clip_before_reduction"] &= self.max_grad_norm is not None
            options["sharding"] = Sharding(self._comm, **sharding)
        elif is_started and distributed.get_world_size() > 1:
            raise Error(
                f"torch.distributed has {distributed.get_world_size()} ranks, but comm=None means "
                "one process; pass an mpi4py communicator over those ranks, or MPI.COMM_SELF if "
                "the gradients are already reduced"
            )
        return options

    def _need_of_whole_tensors(self) -> str:
        return "LAMB's trust ratio"

    def __getstate__(self) -> dict[str, Any]:
        exclude: object = self.exclude_from_weight_decay_fn
        try:
            pickle.dumps(exclude)
        except (AttributeError, pickle.PicklingError):  # a lambda; its answers are kept
            exclude = _LOST_IN_PICKLING
        return super().__getstate__() | {"exclude_from_weight_decay_fn": exclude}
