# SPDX-License-Identifier: Apache-2.0
"""The C++ optimizer, with Python's keywords and types."""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, field
from functools import wraps
from types import SimpleNamespace
from typing import Any, Literal, TypeVar, cast

from . import _native, _ranks
from ._settings import Accumulation, Array, Group, LossScaling, Rule, Schedule, Sharding, State


@dataclass(frozen=True)
class Binding:
    """Other arrays for a tensor."""

    tensor: str
    _: KW_ONLY
    weight: Array | None = None
    """None keeps the present one."""
    gradient: Array | None
    """None marks the tensor as having none."""


@dataclass(frozen=True)
class TrustRatio:
    weight_norm: float
    update_norm: float
    ratio: float


@dataclass(frozen=True)
class TensorNorms:
    gradient: float
    """Unscaled, before clipping."""
    weight: float
    """Before the update."""
    update: float
    lost_elements: int
    """Those that have a gradient, but an 8-bit moment below the range of their neighbours."""


@dataclass(frozen=True)
class Report:
    """What the latest call did."""

    outcome: Literal["none", "applied", "accumulating", "skipped", "measured"]
    applied: bool
    steps: int
    skips: int
    window_calls: int
    gradient_norm: float
    loss_scale: float
    loss_scale_at_floor: bool
    non_finite_tensor: str | None
    trust_ratios: dict[str, TrustRatio]
    tensor_norms: dict[str, TensorNorms] = field(default_factory=dict)
    """Empty unless the step was asked for them."""


CLIP_EPS = 1e-6


def options_of(
    clip_norm: float | None = None,
    loss_scaling: LossScaling | None = None,
    skip_non_finite: bool = False,
    accumulation: Accumulation | None = None,
    seed: int = 0,
    clip_eps: float = CLIP_EPS,
) -> object:
    return SimpleNamespace(
        clip_norm=clip_norm,
        loss_scaling=loss_scaling,
        skip_non_finite=skip_non_finite,
        accumulation=accumulation or Accumulation(),
        seed=seed,
        clip_eps=clip_eps,
    )


def _names(tensors: str | Iterable[str]) -> list[str]:
    return [tensors] if isinstance(tensors, str) else list(tensors)


_Call = TypeVar("_Call", bound=Callable[..., Any])


def _collective_if(involves_ranks: Callable[..., bool]) -> Callable[[_Call], _Call]:
    """Marks a call on an optimizer, so that an error on one rank is raised on all."""

    def mark(call: _Call) -> _Call:
        @wraps(call)
        def marked(*arguments: Any, **keywords: Any) -> Any:
            failures = _native.failed_agreements()
            try:
                return call(*arguments, **keywords)
            except Exception as error:
                optimizer: Any = arguments[0] if arguments else keywords.get("optimizer")
                is_sharded = isinstance(optimizer, Optimizer) and optimizer._is_sharded
                if is_sharded and involves_ranks(optimizer, keywords):
                    _ranks.announce(error, failures, optimizer._handle)
                raise

        return cast(_Call, marked)

    return mark


collective = _collective_if(lambda *_: True)
_collective_unless_accumulating = _collective_if(
    lambda self, keywords: self._handle.step_is_collective(keywords.get("last_in_window") is True)
)


class Optimizer:
    """Updates the groups' arrays in place, and keeps them alive.

    Methods mean what they do in C++, and with `sharding` they are collective as they are there.
    A `stream` is the handle of a CUDA or HIP stream, or the address of an in-order SYCL queue.
    """

    def __init__(
        self,
        groups: Iterable[Group],
        *,
        clip_norm: float | None = None,
        loss_scaling: LossScaling | None = None,
        skip_non_finite: bool = False,
        accumulation: Accumulation | None = None,
        seed: int = 0,
        clip_eps: float = CLIP_EPS,
        sharding: Sharding | None = None,
        stream: int | None = None,
        _gpu: int | None = None,
    ) -> None:
        """It runs where the weights are."""
        options = options_of(clip_norm, loss_scaling, skip_non_finite, accumulation, seed, clip_eps)
        comm = getattr(sharding, "comm", None)
        with _ranks.raising_on_all(comm):
            if comm is not None:
                _ranks.check_launcher(comm)
                if isinstance(sharding, Sharding):
                    sharding = dataclasses.replace(sharding, comm=_ranks.adapted(comm))
            self._handle = _native.Handle(groups, options, sharding, _gpu, stream)
        self._is_sharded = sharding is not None
        self._reduces_each_call = sharding is not None and sharding.reduce_each_call
        if sharding is not None and sharding.overlap:
            _ranks.finalize(self, self._handle.close_exchange)

    @_collective_unless_accumulating
    def step(
        self,
        *,
        gradient_multiplier: float = 1.0,
        last_in_window: bool = False,
        loss_scale: Array | None = None,
        overflow: Array | None = None,
        tensor_norms: bool = False,
        zero_grad: bool = False,
        stream: int | None = None,
    ) -> None:
        """Takes the present gradients. `loss_scale` and `overflow` hold one number each."""
        self._handle.step(
            gradient_multiplier,
            last_in_window,
            loss_scale,
            overflow,
            tensor_norms,
            zero_grad,
            stream,
        )

    @_collective_unless_accumulating
    def measure(
        self,
        *,
        gradient_multiplier: float = 1.0,
        last_in_window: bool = False,
        loss_scale: Array | None = None,
        overflow: Array | None = None,
        tensor_norms: bool = False,
        zero_grad: bool = False,
        stream: int | None = None,
    ) -> None:
        """The first half of `step`: `report` then gives the norm."""
        self._handle.measure(
            gradient_multiplier,
            last_in_window,
            loss_scale,
            overflow,
            tensor_norms,
            zero_grad,
            stream,
        )

    @_collective_if(
        lambda self, _: self._reduces_each_call or self.report().outcome != "accumulating"
    )
    def apply(self, *, gradient_norm: float | None = None, veto: bool = False) -> None:
        """The second half of `step`, clipping by another norm or skipping if asked."""
        self._handle.apply(gradient_norm, veto)

    @collective
    def close_window(
        self,
        *,
        gradient_multiplier: float = 1.0,
        loss_scale: Array | None = None,
        tensor_norms: bool = False,
        stream: int | None = None,
    ) -> None:
        """Applies an open accumulation window without taking gradients."""
        self._handle.close_window(
            gradient_multiplier, False, loss_scale, None, tensor_norms, False, stream
        )

    def gradients_ready(self, tensors: str | Iterable[str]) -> None:
        """With `overlap`, starts to reduce these gradients, which must then stay as they are."""
        self._handle.gradients_ready(_names(tensors))

    def wait_for_weights(self, tensors: str | Iterable[str] | None = None) -> None:
        """With `overlap`, a step's weights may be used only after this. None stands for all."""
        self._handle.wait_for_weights(None if tensors is None else _names(tensors))

    def zero_grad(self) -> None:
        self._handle.zero_grad()

    def report(self) -> Report:
        """Waits for the step."""
        fields = self._handle.report()
        ratios = {name: TrustRatio(*row) for name, row in fields.pop("trust_ratios").items()}
        norms = {name: TensorNorms(*row) for name, row in fields.pop("tensor_norms").items()}
        return Report(**fields, trust_ratios=ratios, tensor_norms=norms)

    @collective
    def add_group(self, group: Group) -> None:
        self._handle.add_groups([group])

    def rebind(self, bindings: Iterable[Binding]) -> None:
        """Gives tensors other arrays of the same shape, order and types. Their state stays."""
        self._handle.rebind(bindings, False)

    def set_has_gradient(self, tensor: str, has_gradient: bool) -> None:
        self._handle.set_has_gradient(tensor, has_gradient)

    def rule(self, group: str) -> Rule:
        name, fields = self._handle.rule(group)
        return next(rule for rule in Rule.__subclasses__() if rule.rule_name == name)(**fields)

    @collective
    def set_rule(self, group: str, rule: Rule) -> None:
        self._handle.set_rule(group, rule)

    @collective
    def set_schedule(self, group: str, schedule: Schedule) -> None:
        self._handle.set_schedule(group, schedule)

    def scheduled_learning_rate(self, group: str) -> float:
        """The rate of the next step: the rule's `lr` times the schedule's factor."""
        return self._handle.scheduled_learning_rate(group)

    @collective
    def set_learning_rate(self, group: str, lr: float) -> None:
        self._handle.set_learning_rate(group, lr)

    @collective
    def set_clip_norm(self, clip_norm: float) -> None:
        self._handle.set_clip_norm(clip_norm)

    @collective
    def set_loss_scale(self, scale: float) -> None:
        self._handle.set_loss_scale(scale)

    @collective
    def set_steps(self, steps: int) -> None:
        """Sets the count of applied steps, which drives the schedules."""
        self._handle.set_steps(steps)

    @collective
    def read_state(self, tensor: str, state: State, destination: Array) -> None:
        """Copies to an array of the tensor's shape: float64 for fp64 weights, else float32."""
        self._handle.read_state(tensor, state, destination)

    @collective
    def write_state(self, tensor: str, state: State, source: Array) -> None:
        """Writing the master also sets the weight."""
        self._handle.write_state(tensor, state, source)

    def step_count(self, tensor: str) -> int:
        return self._handle.step_count(tensor)

    @collective
    def set_step_count(self, tensor: str, count: int) -> None:
        self._handle.set_step_count(tensor, count)

    @collective
    def reset_state(self, tensor: str) -> None:
        self._handle.reset_state(tensor)

    @collective
    def swap_averages(self) -> None:
        """Puts each average in its weight's place. Steps are refused until the next swap."""
        self._handle.swap_averages()

    def refresh_masters(self, tensor: str | None = None) -> None:
        """Derives masters, or one, from 16-bit weights that the caller has overwritten."""
        if tensor is None:
            self._handle.refresh_masters()
        else:
            self._handle.refresh_master(tensor)
