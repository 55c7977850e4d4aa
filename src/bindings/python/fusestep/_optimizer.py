# SPDX-License-Identifier: Apache-2.0
"""The C++ optimizer, with Python's keywords and types."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, field
from functools import wraps
from typing import Any, Literal, SupportsFloat, TypeVar, cast

from . import _native, _ranks
from ._settings import Accumulation, Array, Group, LossScaling, Rule, Schedule, Sharding


@dataclass(frozen=True)
class Binding:
    """New arrays for one tensor, for `Optimizer.rebind`."""

    tensor: str
    _: KW_ONLY
    weight: Array | None = None
    """None keeps the current weight."""
    gradient: Array | None
    """None marks the tensor as having no gradient."""


@dataclass(frozen=True)
class TrustRatio:
    """The norms and the trust ratio of one LAMB tensor, in its latest update."""

    weight_norm: float
    update_norm: float
    ratio: float


@dataclass(frozen=True)
class TensorNorms:
    """The 2-norms of one whole tensor in one step."""

    gradient: float
    """The gradient's norm, after unscaling and before clipping."""
    weight: float
    """The weight's norm before the update, or its master's if it has one."""
    update: float
    """The norm of the change that the step made."""
    lost_elements: int
    """With 8-bit moments, the number of elements that have a gradient, but whose moment is too
    small to be stored beside its neighbours'."""


@dataclass(frozen=True)
class Report:
    """What the latest step did, and the optimizer's running counts."""

    outcome: Literal["none", "applied", "accumulating", "skipped", "measured"]
    applied: bool
    steps: int
    """The number of steps applied so far."""
    skips: int
    """The number of steps skipped so far."""
    window_calls: int
    """The number of calls so far in the open accumulation window."""
    gradient_norm: float
    """The 2-norm of all gradients, unscaled and before clipping. 0 if it was not measured."""
    loss_scale: float
    """With loss scaling, multiply the next loss by this."""
    loss_scale_at_floor: bool
    non_finite_tensor: str | None
    """The first tensor whose gradient was infinite or NaN."""
    trust_ratios: dict[str, TrustRatio]
    tensor_norms: dict[str, TensorNorms] = field(default_factory=dict)
    """Empty unless the step had `tensor_norms=True`."""
    finished: bool = False
    """With L-BFGS or Broyden, as all that follows: the weights hold the best point, and steps do
    nothing."""
    stop_reason: Literal["none", "converged", "evaluation_limit", "stalled", "non_finite"] = "none"
    loss: float = math.inf
    """At the best point so far."""
    projected_gradient_norm: float = math.inf
    """The gradient's 2-norm there, over the cells that no bound holds."""
    iterations: int = 0
    evaluations: int = 0


class Snapshot:
    """The weights and all state of one optimizer, as `Optimizer.snapshot` has copied them."""

    def __init__(self) -> None:
        self._handle = _native.Snapshot()


def _handle_of(snapshot: Snapshot) -> _native.Snapshot:
    if not isinstance(snapshot, Snapshot):
        raise _native.Error(f"the snapshot is {snapshot!r}, expected a result of snapshot()")
    return snapshot._handle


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


def _collective_constructor(call: _Call) -> _Call:
    @wraps(call)
    def marked(*arguments: Any, **keywords: Any) -> None:
        with _ranks.raising_on_all(getattr(keywords.get("sharding"), "comm", None)):
            call(*arguments, **keywords)

    return cast(_Call, marked)


collective = _collective_if(lambda *_: True)
_collective_unless_accumulating = _collective_if(
    lambda self, keywords: self._handle.step_is_collective(keywords.get("last_in_window") is True)
)


class Optimizer:
    """Updates the groups' arrays in place, on the device that holds them, and keeps them alive.

    With `clip_norm`, `loss_scaling` or `skip_non_finite`, a step is skipped if any gradient is
    infinite or NaN. After 50 such skips in a row, the next step raises. `seed` is for stochastic
    rounding. A `stream` is the handle of a CUDA or HIP stream, or the address of an in-order SYCL
    queue.

    With `sharding`, all ranks must make each call together, unless it is marked "Local".
    """

    @_collective_constructor
    def __init__(
        self,
        groups: Iterable[Group],
        *,
        # begin generated in_python.keywords: Options
        clip_norm: float | None = None,
        loss_scaling: LossScaling | None = None,
        skip_non_finite: bool = False,
        accumulation: Accumulation | None = None,
        seed: int = 0,
        clip_eps: float = 0.0,
        # end generated
        sharding: Sharding | None = None,
        stream: int | None = None,
        _gpu: int | None = None,
    ) -> None:
        options = dict(locals())
        if (comm := getattr(sharding, "comm", None)) is not None:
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
        loss: SupportsFloat | None = None,
        gradient_multiplier: float = 1.0,
        last_in_window: bool = False,
        loss_scale: Array | None = None,
        overflow: Array | None = None,
        tensor_norms: bool = False,
        zero_grad: bool = False,
        stream: int | None = None,
    ) -> None:
        """Updates the weights from the current gradients. L-BFGS and Broyden also need the `loss`
        at the present weights.

        With accumulation, it adds the gradients to the window's sum, and only the window's last
        call updates. The calls before that are local, unless the sharding has `reduce_each_call`.
        `last_in_window` ends the window early.

        `loss_scale` is your own loss scale, and `overflow` is a flag that skips the step if it is
        not 0. Each is an array of one number. `tensor_norms` fills `Report.tensor_norms`, and
        `zero_grad` zeroes the gradients after using them.
        """
        self._handle.step(
            gradient_multiplier,
            last_in_window,
            loss_scale,
            overflow,
            tensor_norms,
            zero_grad,
            stream,
            None if loss is None else float(loss),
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
        """Does the first half of `step`: it measures the gradients, so that `report` gives their
        norm. Leave them unchanged until `apply`."""
        self._handle.measure(
            gradient_multiplier,
            last_in_window,
            loss_scale,
            overflow,
            tensor_norms,
            zero_grad,
            stream,
            None,
        )

    @_collective_if(
        lambda self, _: self._reduces_each_call or self.report().outcome != "accumulating"
    )
    def apply(self, *, gradient_norm: float | None = None, veto: bool = False) -> None:
        """Does the second half of `step`, after `measure`. It clips by `gradient_norm`, or by the
        measured norm if that is None. `veto` skips the step."""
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
        """Ends an accumulation window early, and updates the weights from its sum. The current
        gradients are not added. Does nothing if no window is open."""
        self._handle.close_window(
            gradient_multiplier, False, loss_scale, None, tensor_norms, False, stream, None
        )

    def gradients_ready(self, tensors: str | Iterable[str]) -> None:
        """With `overlap` in the sharding, starts to reduce these tensors' gradients in the
        background. Leave them unchanged until the next step returns. Local."""
        self._handle.gradients_ready(_names(tensors))

    def wait_for_weights(self, tensors: str | Iterable[str] | None = None) -> None:
        """With `overlap` in the sharding, waits until these tensors' new weights have arrived. Call
        it after a step, before you use them. None waits for all weights. Local."""
        self._handle.wait_for_weights(None if tensors is None else _names(tensors))

    def zero_grad(self) -> None:
        """Fills all gradients with zeros. Local."""
        self._handle.zero_grad()

    def report(self) -> Report:
        """Waits for the latest step, and returns what it did. Local."""
        fields = self._handle.report()
        ratios = {name: TrustRatio(*row) for name, row in fields.pop("trust_ratios").items()}
        norms = {name: TensorNorms(*row) for name, row in fields.pop("tensor_norms").items()}
        return Report(**fields, trust_ratios=ratios, tensor_norms=norms)

    @collective
    def add_group(self, group: Group) -> None:
        """Adds a group of tensors. Their step counts start at 0."""
        self._handle.add_groups([group])

    def rebind(self, bindings: Iterable[Binding]) -> None:
        """Gives tensors new arrays of the same shapes and types, and keeps their state. Local."""
        self._handle.rebind(bindings, False)

    def set_has_gradient(self, tensor: str, has_gradient: bool) -> None:
        """Marks a tensor as having a gradient or not. Steps skip a tensor without one. Local."""
        self._handle.set_has_gradient(tensor, has_gradient)

    def rule(self, group: str) -> Rule:
        """Returns a group's rule and its settings. Local."""
        name, fields = self._handle.rule(group)
        return next(rule for rule in Rule.__subclasses__() if rule.rule_name == name)(**fields)

    @collective
    def set_rule(self, group: str, rule: Rule) -> None:
        """Changes the settings of a group's rule. It must stay the same kind of rule."""
        self._handle.set_rule(group, rule)

    @collective
    def set_schedule(self, group: str, schedule: Schedule) -> None:
        """Changes the schedule of a group's learning rate."""
        self._handle.set_schedule(group, schedule)

    def scheduled_learning_rate(self, group: str) -> float:
        """Returns a group's rate for the next step: its `lr` times the schedule's factor. Local."""
        return self._handle.scheduled_learning_rate(group)

    @collective
    def set_learning_rate(self, group: str, lr: float) -> None:
        """Sets the `lr` of a group's rule. The schedule still multiplies it."""
        self._handle.set_learning_rate(group, lr)

    @collective
    def set_clip_norm(self, clip_norm: float) -> None:
        """Sets the norm that gradients are clipped to; infinity clips nothing. The optimizer must
        have been made with `clip_norm`, `loss_scaling` or `skip_non_finite`."""
        self._handle.set_clip_norm(clip_norm)

    @collective
    def set_loss_scale(self, scale: float) -> None:
        """Sets the loss scale. It needs `loss_scaling`, and no open accumulation window."""
        self._handle.set_loss_scale(scale)

    @collective
    def set_steps(self, steps: int) -> None:
        """Sets the count of applied steps, which drives the schedules."""
        self._handle.set_steps(steps)

    @collective
    def read_state(self, tensor: str, state: str, destination: Array) -> None:
        """Copies an array of a tensor's state to `destination`, which has that array's shape. It
        holds float64 for fp64 weights, and otherwise float32. `state` is "master", "average",
        or the name of one of the rule's arrays, such as "first_moment". A number that the rule
        keeps is a float64 array without axes."""
        self._handle.read_state(tensor, state, destination)

    @collective
    def write_state(self, tensor: str, state: str, source: Array) -> None:
        """Overwrites an array of a tensor's state. Writing the master also sets the weight."""
        self._handle.write_state(tensor, state, source)

    def step_count(self, tensor: str) -> int:
        """Returns the number of updates that a tensor has had. Local."""
        return self._handle.step_count(tensor)

    @collective
    def set_step_count(self, tensor: str, count: int) -> None:
        """Sets a tensor's count of updates, which bias correction uses."""
        self._handle.set_step_count(tensor, count)

    @collective
    def reset_state(self, tensor: str) -> None:
        """Resets a tensor's moments and step count, and restarts its average. Its master stays."""
        self._handle.reset_state(tensor)

    @collective
    def snapshot(self, overwritten: Snapshot | None = None) -> Snapshot:
        """Copies the weights and all state, in memory. Give an earlier snapshot to reuse its
        memory, which is faster."""
        snapshot = Snapshot() if overwritten is None else overwritten
        self._handle.snapshot(_handle_of(snapshot))
        return snapshot

    @collective
    def restore(self, snapshot: Snapshot) -> None:
        """Goes back to a snapshot of this optimizer, to the bit. Settings such as the learning rate
        stay as they are now."""
        self._handle.restore(_handle_of(snapshot))

    @collective
    def restore_best(self) -> None:
        """With L-BFGS or Broyden, puts the best point so far into the weights, in place of the next
        one to try. The search can go on from there."""
        self._handle.restore_best()

    @collective
    def objective_changed(self) -> None:
        """Says that later losses are those of another function, or that you have set the weights.
        The search starts again from its best point, or from the weights that you set, and keeps
        what it knows of the curvature."""
        self._handle.objective_changed()

    @collective
    def swap_averages(self) -> None:
        """Puts each average in its weight's place, for evaluation. A second call restores the
        weights exactly. Between the two, steps, saves and loads raise an error."""
        self._handle.swap_averages()

    def refresh_masters(self, tensor: str | None = None) -> None:
        """Rebuilds one tensor's master, or with None all, from the 16-bit weights. Only a group
        without `master_follows_weight` needs it. Local."""
        if tensor is None:
            self._handle.refresh_masters()
        else:
            self._handle.refresh_master(tensor)
