# SPDX-License-Identifier: Apache-2.0
"""Schedule-free AdamW, whose parameters hold one point for training and another for evaluation."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim.optimizer import ParamsT

from .. import Error, Rule, ScheduleFree, _checkpoint
from . import _groups, _stacks, _tensors
from ._base import FusedOptimizer
from ._engine import Engine
from ._groups import ParamGroup
from ._tracking import collective

_TRAIN_KEY = "train_param"
"""During evaluation, the entry's copy of the weights that training goes on from."""


class FusedScheduleFreeAdamW(FusedOptimizer):
    """Schedule-free AdamW, with the arguments of `schedulefree.AdamWScheduleFree`. Call `eval()`
    before you evaluate the model, and `train()` before the next step."""

    @collective
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = None,
        **options: Any,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "warmup_steps": warmup_steps,
            "r": r,
            "weight_lr_power": weight_lr_power,
            "train_mode": True,
        }
        super().__init__(params, defaults, foreach=foreach, **options)

    def _rules(self, group: ParamGroup, lr: float) -> tuple[Rule, ...]:
        _groups.require(group, "decoupled_weight_decay", True, "schedule-free AdamW")
        beta1, beta2 = map(float, group["betas"])
        numbers = {
            key: float(group[key]) for key in ("eps", "weight_decay", "r", "weight_lr_power")
        }
        return (
            ScheduleFree(
                lr=lr, beta1=beta1, beta2=beta2, warmup_steps=group["warmup_steps"], **numbers
            ),
        )

    @property
    def _is_training(self) -> bool:
        return bool(self.param_groups[0]["train_mode"])

    def _set_mode(self, is_training: bool) -> None:
        for group in self.param_groups:
            group["train_mode"] = is_training

    @contextmanager
    def _averages_in(self) -> Iterator[None]:
        super().swap_averages()
        try:
            self.wait_for_weights()
            yield
        finally:
            super().swap_averages()
            self.wait_for_weights()

    @collective
    def eval(self) -> None:
        """Puts the averaged weights into the parameters."""
        if not self._is_training:
            return
        engine, state = self._current_engine(), self._internals.state
        with self._averages_in(), torch.inference_mode(False):
            averages = [member.source.clone() for member in engine.members]
        self._set_mode(False)
        for member in engine.members:
            with torch.inference_mode(False):
                weights = _tensors.like_param(member.param, member.source.clone())
            state.setdefault(member.param, {})[_TRAIN_KEY] = weights
            member.source.copy_(averages.pop(0))

    @collective
    def train(self) -> None:
        """Puts the weights for training back into the parameters, to the bit. Where you have
        changed a weight during evaluation, training goes on from your value."""
        if self._is_training:
            return
        self._end_loan()
        _stacks.reshard(self.param_groups)
        state = self._internals.state
        evaluated: dict[Tensor, Tensor] = {}
        for group in self.param_groups:
            for param in group["params"]:
                entry, weight = state.get(param, {}), _tensors.local(param).detach()
                if _TRAIN_KEY in entry:
                    evaluated[param] = weight.clone()
                    weight.copy_(_tensors.local(entry[_TRAIN_KEY]))
                elif "z" in entry:  # the schedulefree package saves only the average
                    z = _tensors.local(self.read_state(param, "z"))
                    weight.copy_(weight.to(z).lerp(z, 1 - group["betas"][0]))
            increment_version(group["params"])
        self._set_mode(True)
        for param, entry in list(state.items()):
            if entry.pop(_TRAIN_KEY, None) is not None and not entry:
                del state[param]
        self._take_edits(evaluated)

    def _take_edits(self, evaluated: dict[Tensor, Tensor]) -> None:
        """Starts all three sequences anew in the cells that no longer held their average."""
        members = [each for each in self._current_engine().members if each.param in evaluated]
        with self._averages_in():
            edits = {each: each.source != evaluated[each.param] for each in members}
        for member, is_edited in edits.items():
            param, values = member.param, evaluated.pop(member.param)
            if is_edited.any():
                member.source.copy_(torch.where(is_edited, values, member.source))
                z = _tensors.local(self.read_state(param, "z"))
                self.write_state(param, "z", torch.where(is_edited, values, z))

    def swap_averages(self) -> None:
        """Calls `eval` during training, and otherwise `train`."""
        (self.eval if self._is_training else self.train)()

    def _engine_for_step(self, device: torch.device) -> Engine:
        if not self.param_groups[0]["train_mode"]:
            raise Error(
                "step is refused while the parameters hold the averages; call train() first"
            )
        return super()._engine_for_step(device)

    def _translate(self, saved: dict[str, Any]) -> dict[str, Any]:
        """The schedulefree package keeps in each group what is kept here for each parameter."""
        groups, state = list(map(dict, saved["param_groups"])), dict(saved["state"])
        for group in groups:
            if "k" in group:
                numbers = {key: max(group.pop(key), 0) for key in ("lr_max", "weight_sum")}
                shared = {key: torch.tensor(n, dtype=torch.float64) for key, n in numbers.items()}
                shared["step"] = group.pop("k")
                group.pop("scheduled_lr", None)
                state |= {key: state[key] | shared for key in group["params"] if state.get(key)}
        return super()._translate(saved | {"state": state, "param_groups": groups})

    @contextmanager
    def _engine_for_file(self, call: str) -> Iterator[Engine]:
        """A checkpoint holds the weights for training, and an export those of the parameters."""
        was_training = self._is_training
        exports_averages = call == "export_weights" and not was_training
        self.train()
        try:
            with super()._engine_for_file(call) as engine:
                if exports_averages:
                    engine.library.swap_averages()
                try:
                    yield engine
                finally:
                    if exports_averages:
                        engine.library.swap_averages()
        finally:
            if not was_training:
                self.eval()

    def _take_loaded_values(
        self, engine: Engine, values: dict[str, _checkpoint.Value], groups: dict[str, str]
    ) -> None:
        is_training = self._is_training
        super()._take_loaded_values(engine, values, groups)
        self._set_mode(is_training)
