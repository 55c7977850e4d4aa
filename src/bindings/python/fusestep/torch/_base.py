# SPDX-License-Identifier: Apache-2.0
"""What the drop-ins share: `torch.optim.Optimizer`'s protocol, and our own methods."""

import dataclasses
from collections.abc import Callable
from types import EllipsisType, SimpleNamespace
from typing import Any, Literal, TypeAlias, TypedDict, Unpack

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.autograd import profiler
from torch.autograd.graph import increment_version
from torch.optim.optimizer import (
    Optimizer,
    ParamsT,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
)

from .. import Average, Error, Report, _native, _ranks
from .._settings import Communicator, Moments
from . import (
    _formats,
    _graphs,
    _group_steps,
    _groups,
    _interrupts,
    _masters,
    _names,
    _scaler,
    _stacks,
    _tensors,
)
from ._engine import Engine
from ._groups import SHOWN_KEY, ParamGroup
from ._member import NUMBER_KEYS, Member
from ._saving import SavingOptimizer
from ._tracking import Internals, collective, without_collections

MasterWeights: TypeAlias = bool | Literal["remainder", "stochastic_rounding"] | None
Closure: TypeAlias = Callable[[], Any]


class OwnOptions(TypedDict, total=False):
    """The keywords that FuseStep adds to every class. docs/pytorch.md explains them."""

    set_grad_none: bool
    master_weights: MasterWeights
    moments: Moments
    average: Average | None
    max_grad_norm: float | None
    lower_bound: float | None
    upper_bound: float | None
    seed: int
    comm: Communicator | None
    overlap: bool | Literal["weights"]
    check_ranks: bool


class Options(OwnOptions, total=False):
    """The same, with the keywords that most of PyTorch's classes have."""

    maximize: bool
    foreach: bool | None
    fused: bool | None
    differentiable: bool


class FusedOptimizer(SavingOptimizer):
    def __init__(self, params: ParamsT, defaults: ParamGroup, **options: Unpack[Options]) -> None:
        self._internals = Internals()
        comm = options.get("comm")
        self._comm = None if comm is None else _ranks.adapted(comm)
        self._overlap = options.get("overlap", False)
        self._seed = options.get("seed", 0)
        self._check_ranks = options.get("check_ranks", True)
        self.set_grad_none = options.get("set_grad_none", True)
        self.master_weights = options.get("master_weights")
        self.moments = options.get("moments", "full")
        self.max_grad_norm = options.get("max_grad_norm")
        # These keys are added only if set. _state_dict.complete_group says why.
        defaults |= {"maximize": True} if options.get("maximize") else {}
        for key in "average", "lower_bound", "upper_bound":
            defaults |= {} if options.get(key) is None else {key: options.get(key)}
        with self._collective_call():
            for key in options.keys() - Options.__optional_keys__:
                raise TypeError(f"{type(self).__name__} got an unexpected keyword argument {key!r}")
            if isinstance(self._overlap, str) and self._overlap != "weights":
                raise ValueError(f'overlap is {self._overlap!r}, expected False, True or "weights"')
            _groups.check_keywords(*map(options.get, ("foreach", "fused", "differentiable")))
            if comm is not None:
                _ranks.check_launcher(comm)
            self._checked: set[object] | None = set()
            """During construction, the identities of the settings that have been checked."""
            with without_collections():
                super().__init__(params, defaults)
            self._checked = None
            # Without comm, the engine is built later, so the model may still be moved or loaded.
            if comm is not None:
                self._current_engine()

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler asks this before each step. If it is False, the scaler unscales and skips by
        itself, which is what Lightning's clipping and Accelerate's `step_was_skipped` expect."""
        self._internals.scaler_has_asked = True
        params = (param for group in self.param_groups for param in group["params"])
        return (
            self._comm is not None
            or self._accumulates()
            or self._internals.loss_scale is not None
            or self.capturable
            or any(param.dtype == torch.float16 for param in params)  # it refuses to unscale those
            or _tensors.is_capturing(self._device())
        )

    def _accumulates(self) -> bool:
        return self._engine is not None and self._engine.accumulates

    # torch.optim.Optimizer

    def add_param_group(self, param_group: ParamGroup) -> None:
        """Adds a group of parameters, as in PyTorch."""
        if getattr(self, "_checked", None) is None:
            self._add_later(param_group)
        else:
            self._append_group(param_group)
            self._check_new_group(param_group)

    @collective
    def _add_later(self, param_group: ParamGroup) -> None:
        self._append_group(param_group)
        try:
            self._check_new_group(param_group)
            self.forget_graphs()
            if self._comm is not None:
                self._current_engine()
        except Exception:
            self.param_groups.pop()
            raise

    def _append_group(self, group: ParamGroup) -> None:
        # PyTorch's own method scans all earlier parameters, which for many groups takes minutes.
        first_only: Any = SimpleNamespace(
            defaults=self.defaults, param_groups=self.param_groups[:1]
        )
        Optimizer.add_param_group(first_only, group)
        ids, listed = set(map(id, group["params"])), self._internals.listed
        if not ids.isdisjoint(listed) and any(
            id(param) in ids for other in self.param_groups for param in other["params"]
        ):
            raise ValueError("some parameters appear in more than one parameter group")
        listed |= ids
        self.param_groups.append(group)

    def _check_new_group(self, group: ParamGroup) -> None:
        if isinstance(group["lr"], Tensor) and group["lr"].numel() != 1:
            raise ValueError(f"Tensor lr must be 1-element, and has {group['lr'].numel()}")
        if self._counts_in_groups and ("step" in group or SHOWN_KEY in group):
            _group_steps.forget_inherited(group)
            _group_steps.edits([group])
        checked = getattr(self, "_checked", None)
        if (identity := _groups.identity_of(group)) not in (checked or ()):
            self._checked_settings(len(self.param_groups) - 1, group, float(group["lr"]))
        if checked is not None:
            checked.add(identity)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Sets the gradients to None or to zeros. By default, `set_grad_none` chooses which."""
        if self._internals.checks is not None:
            self._internals.checks.forget_gradients()
        if not (self.set_grad_none if set_to_none is None else set_to_none):
            super().zero_grad(set_to_none=False)
            return
        for group in self.param_groups:
            for param in group["params"]:
                param.grad = None

    def step(self, closure: Closure | None = None, *retired: Any, **keywords: Any) -> Any:
        """Updates the parameters from their gradients, and returns the closure's loss, if any.

        `gradient_multiplier` multiplies the gradients, and `tensor_norms=True` fills that field of
        the report. It also takes Apex's keyword `grad_scaler`.
        """
        if torch.compiler.is_compiling():
            return _step_uncompiled(self, closure, *retired, **keywords)
        # The signature leaves `grad_scaler` out, because GradScaler warns if it sees that name.
        # PyTorch's wrapper for hooks and profilers would take a fifth of a small model's step.
        is_watched = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or profiler._is_profiler_enabled
        )
        failures, internals = _native.failed_agreements(), self._internals
        internals.has_stepped = internals.scaler_has_asked = False
        try:
            if is_watched and type(self).step is FusedOptimizer.step:  # a subclass's is wrapped
                arguments: tuple[Any, ...] = (
                    () if closure is None and not retired else (closure, *retired)
                )
                watched = Optimizer.profile_hook_step(FusedOptimizer._step)
                return watched(self, *arguments, **keywords)
            return self._step(closure, *retired, **keywords)
        except BaseException as error:
            # GradScaler removes these only after a step that succeeds, and would square the scale.
            for name in "grad_scale", "found_inf":
                self.__dict__.pop(name, None)
            if (
                self._comm is not None
                and isinstance(error, Exception)
                and not internals.has_stepped
            ):
                handle = self._native_handle()
                # Within an accumulation window, no rank is waiting for this one.
                if handle is None or handle.step_is_collective(False):
                    _ranks.announce(error, failures, handle, self._comm)
            if isinstance(error, Error):
                _names.reword(error, self._words)
            raise

    step.hooked = True  # type: ignore[attr-defined]

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        # functools.wraps copies `hooked`, and PyTorch would then run no hooks for this step.
        if (step := vars(cls).get("step")) not in (None, FusedOptimizer.step):
            getattr(step, "__dict__", {}).pop("hooked", None)

    def _step(
        self,
        closure: Closure | None = None,
        grads: object = None,
        output_params: object = None,
        scale: object = None,
        grad_norms: object = None,
        grad_scaler: GradScaler | None = None,
        *,
        gradient_multiplier: float = 1.0,
        tensor_norms: bool = False,
    ) -> Any:
        if not (grads is output_params is scale is grad_norms is None):
            raise Error(
                "step no longer takes grads, output_params, scale or grad_norms; leave gradients "
                "in .grad, and use master_weights, a GradScaler and max_grad_norm instead"
            )
        loss = None
        if closure is not None:
            with torch.set_grad_enabled(True):
                loss = closure()
        if grad_scaler is not None and not grad_scaler.is_enabled():
            grad_scaler = None
        if self._comm is None:
            self._update(grad_scaler, gradient_multiplier, tensor_norms)
        else:
            with _interrupts.put_off(self._native_handle):
                self._update(grad_scaler, gradient_multiplier, tensor_norms)
        return loss

    def _update(self, grad_scaler: GradScaler | None, multiplier: float, takes_norms: bool) -> None:
        internals = self._internals
        device = internals.engine.device if internals.engine else self._device()
        if is_capturing := _tensors.is_capturing(device):
            engine = self._engine_for_capture(grad_scaler)
        else:
            engine = self._engine_for_step(device)
        attributes = self.__dict__
        is_scaled = "found_inf" in attributes or "grad_scale" in attributes
        if (checks := internals.checks) is not None:
            handle = engine.library._handle
            is_collective = handle.step_is_collective(False)
            were_unscaled = grad_scaler is not None or (
                is_scaled and attributes.get("grad_scale") is None
            )
            checks.check(handle, is_collective, were_unscaled, engine.sums_over_ranks)
        if grad_scaler is None and internals.loss_scale is None and not is_scaled:
            engine.step(internals.state, None, None, multiplier, takes_norms)
        else:
            self._scaled_step(engine, grad_scaler, multiplier, takes_norms)
        internals.has_stepped = True
        if checks is not None and is_collective:
            checks.count_step()
        if self._counts_in_groups and not is_capturing:
            _group_steps.show_all(self.param_groups, engine)

    def _engine_for_capture(self, scaler: GradScaler | None) -> Engine:
        """Returns the engine for a captured step, or refuses what a graph cannot replay."""
        internals, groups = self._internals, self.param_groups
        engine = internals.engine
        self._catch_up_groups()
        if (
            engine is None
            or [list(map(id, group["params"])) for group in groups] != engine.ids
            or any(member.param.grad is not None for member in engine.live.without_state)
            or any(param.grad is not None for param in engine.frozen)
        ):
            _graphs.refuse("a first step, which allocates the state", _graphs.STEP_FIRST)
        if self._comm is not None:
            _graphs.refuse(
                "a step with comm, which waits for other ranks", "step outside the graph"
            )
        scales = (internals.loss_scale, *map(self.__dict__.get, ("grad_scale", "found_inf")))
        _graphs.check_scaling(scales, scaler is not None, engine.accumulates, engine.device)
        for index, group in enumerate(groups):
            _graphs.check_group(index, group, engine.device)
        rates = self._device_rates(True)
        settings = [
            self._settings(group, 0.0 if index in rates else float(group["lr"]))
            for index, group in enumerate(groups)
        ]
        if (
            not engine.is_current(internals.state)
            or any(g.get("step") is not g.get(SHOWN_KEY) for g in groups)
            or [each.form() for each in settings] != [g.settings.form() for g in engine.groups]
            or (self.max_grad_norm is None) != (engine.clip_norm is None)
        ):
            _graphs.refuse("an edit that moves or replaces a tensor", _graphs.STEP_FIRST)
        if internals.loan is not None and internals.loan.is_held():
            _graphs.refuse("the copy that a state_dict needs", "step once after you have taken it")
        internals.loan, internals.known, engine.was_captured = None, None, True
        engine.read_by_graphs += [rate.detach() for rate in rates.values()]
        self._guard_groups(engine, rates)
        self._send_settings(engine, settings, rates)
        return engine

    def _scaled_step(
        self, engine: Engine, scaler: GradScaler | None, multiplier: float, takes_norms: bool
    ) -> None:
        scale, overflow = self.__dict__.get("grad_scale"), self.__dict__.get("found_inf")
        if self._internals.loss_scale is not None:
            if scaler is not None or overflow is not None or scale is not None:
                raise Error("a GradScaler has its own scale; first call set_loss_scale(None)")
            scale = self._internals.loss_scale
        elif scaler is not None and overflow is None:
            scale, overflow = _scaler.scale_and_overflow(scaler, self)
        # For a rank without gradients, the scaler's flag is a plain 0.
        scale, overflow = (
            value.detach().to(engine.device) if torch.is_tensor(value) else None
            for value in (scale, overflow)
        )
        sees_more = self._comm is not None or engine.accumulates
        if sees_more and scaler is None and "found_inf" in self.__dict__:
            scaler = _scaler.calling_scaler(self)
        engine.step(self._internals.state, scale, overflow, multiplier, takes_norms)
        if sees_more and scaler is not None:
            _scaler.tell_outcome(scaler, self, engine.library.report())

    # Apex's

    @property
    def param_groups_master(self) -> list[ParamGroup]:
        """The master weights in the shape of `param_groups`, as in Apex. They stay current, and you
        may assign to them. Reading this allocates every parameter's state."""
        internals = self._internals
        wanted = (group.get("master_weights", self.master_weights) for group in self.param_groups)
        if not any(wanted):
            return [{"params": [None] * len(group["params"])} for group in self.param_groups]
        with self._collective_call():
            engine = self._current_engine()
            narrow = (each for each in engine.members if _formats.MASTER_KEY in each.keys)
            if any(each.is_cut or each.master == "remainder" for each in narrow):
                raise Error(
                    "param_groups_master needs whole fp32 masters, so master_weights=True and no "
                    'comm; otherwise use read_state and write_state with "master_param"'
                )
            internals.masters = internals.masters or _masters.MasterGroups([])
            self._show_masters(engine)
        return internals.masters.groups

    @param_groups_master.setter
    def param_groups_master(self, groups: list[ParamGroup] | None) -> None:
        with self._collective_call():
            self._assign_masters(_masters.paired(self.param_groups, groups))
        self._internals.masters = None

    # FuseStep's own

    def wait_for_weights(self) -> None:
        """With `overlap="weights"`, waits until all new weights have arrived. Call it before any
        read that PyTorch's operations do not see, such as one through an older view."""
        engine = self._internals.engine
        if engine is not None and engine.overlap is not None:
            engine.wait_for_weights()
            engine.library.wait_for_weights()

    def report(self) -> Report:
        """Waits for the latest step, and returns what it did."""
        self._check_graphs()
        # This must not build the engine, since that would need all ranks.
        report = Report("none", False, self._internals.steps, 0, 0, 0.0, 1.0, False, None, {})
        if self._engine is not None:
            report = self._engine.library.report()
        if self._internals.scaler_has_asked:
            report = dataclasses.replace(report, outcome="skipped", applied=False)
        if self._internals.loss_scale is None:
            return report
        return dataclasses.replace(report, loss_scale=float(self._internals.loss_scale))

    @collective
    def set_step(self, count: int) -> None:
        """Sets the optimizer's and every parameter's count of updates."""
        self._check_averages_are_out("set_step")
        engine = self._current_engine()
        engine.library.set_steps(count)
        engine.set_counts(self._internals.state, dict.fromkeys(engine.members, count))
        _group_steps.show_all(self._counting_groups, engine)

    @collective
    def swap_averages(self) -> None:
        """Puts each average in its weight's place, for evaluation. A second call restores the
        weights exactly. Between the two, steps, saves and loads raise an error."""
        _stacks.reshard(self.param_groups)
        engine = self._current_engine()
        with engine.writing() as library:
            library.swap_averages()
            engine.averages_are_in = not engine.averages_are_in
        increment_version(engine.gradients.params)

    @collective
    def set_limits(
        self,
        param: Tensor,
        *,
        lower_bound: Tensor | EllipsisType | None = ...,
        upper_bound: Tensor | EllipsisType | None = ...,
        step_factor: Tensor | EllipsisType | None = ...,
    ) -> None:
        """Gives each cell of a parameter its own bounds, and a factor for its steps. A factor of 0
        freezes the cell. Every step reads the tensors' present values. None removes one,
        and those that you leave out stay."""
        if param not in self._names_of_params():
            raise Error("set_limits got a tensor that is not among the optimizer's parameters")
        given = {"lower_bound": lower_bound, "upper_bound": upper_bound, "step_factor": step_factor}
        limits = _tensors.changed_limits(self._internals.limits.get(param, {}), given, param)
        had_engine = self._engine is not None
        self._rebuild_engine()
        self._internals.limits[param] = limits
        if had_engine:
            self._current_engine()

    @collective
    def share_buffers(self, model: nn.Module) -> None:
        """With `comm`, gives all ranks rank 0's buffers and other parameters of the model, as
        DistributedDataParallel does."""
        if self._comm is None:
            return
        handle, own = self._current_engine().library._handle, self._names_of_params()
        others = (param for param in model.parameters() if param not in own)
        for tensor in (*model.buffers(), *others):
            if not _tensors.is_dtensor(tensor):
                on_host = tensor.detach().cpu().contiguous()
                handle.broadcast(on_host.data_ptr(), on_host.nbytes)
                tensor.detach().copy_(on_host)
        if self._internals.checks is not None:
            self._internals.checks.trust(model)

    def _member_with(self, param: Tensor, key: str) -> tuple[Engine, Member]:
        """Gives the parameter its state, if it has none yet."""
        self._check_averages_are_out("reading or writing state")
        engine = self._current_engine()
        member = engine.member_of.get(param)
        if member is None or key not in member.keys:
            kept = "is not trained" if member is None else f"has only {list(member.keys)}"
            raise Error(f"there is no {key!r} for this parameter, which {kept}")
        if not member.has_state(self._internals.state.get(param)):
            engine.bind(self._internals.state, lambda each: each is member)
        return engine, member

    @collective
    @torch.inference_mode(False)
    def read_state(self, param: Tensor, key: str) -> Tensor:
        """Returns a copy of `state[param][key]` in full precision and whole, however it is
        stored."""
        engine, member = self._member_with(param, key)
        engine.start_averages()
        array: Tensor = _tensors.local(self._internals.state[param][key])
        if key in NUMBER_KEYS:
            return array.clone()
        if key in member.block_arrays:
            return engine.whole_values(member, key)
        if member.is_cut:
            values = engine.whole_values(member, key)
        else:
            order = _formats.order_of(member.weight)
            values = _formats.values_of(member.source, key, array, order)
        return _tensors.like_param(param, values.clone() if values is array else values)

    @collective
    @torch.inference_mode(False)
    def write_state(self, param: Tensor, key: str, values: Tensor) -> None:
        """Stores values in the parameter's shape as `state[param][key]`. Writing the master sets
        the weight too."""
        engine, member = self._member_with(param, key)
        array = _tensors.local(self._internals.state[param][key])
        values = _tensors.local(values).detach()
        if key in NUMBER_KEYS:
            array.fill_(values)
            return
        target = member.new_values(key)
        if not _formats.shows_its_values(target, values):
            raise Error(
                f"the {key} for {member.what} is {values.dtype} {tuple(values.shape)}, expected "
                f"floating-point numbers of shape {tuple(target.shape)}"
            )
        engine.start_averages()
        array.add_(0)  # its version tells `start_averages` that it was written
        with engine.writing() as library:
            dense = _tensors.as_real(target.copy_(values))
            library.write_state(member.name, member.keys[key], dense)
        increment_version([param])


_step_uncompiled = torch.compiler.disable(FusedOptimizer.step)  # type: ignore[no-untyped-call]
