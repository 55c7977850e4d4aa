# SPDX-License-Identifier: Apache-2.0
"""What the drop-ins share: `torch.optim.Optimizer`'s protocol, over an Engine."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, TypeAlias

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.autograd import profiler
from torch.optim.optimizer import (
    Optimizer,
    ParamsT,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
)

from .. import Error, Group, LoadResult, Report, Rule, SaveResult, Sharding, _checkpoint, _native
from .._optimizer import options_of
from .._settings import Communicator, Master, Moments, State
from . import _graphs, _scaler, _state, _tensors
from ._engine import Engine, Member
from ._state import Entry, LentState, ParamGroup

MasterWeights: TypeAlias = bool | Literal["remainder", "stochastic_rounding"]
Closure: TypeAlias = Callable[[], Any]

_PICKLE_VERSION = 1


class FusedOptimizer(Optimizer):
    """`param_groups` is the truth. Each call first brings the engine up to date with it."""

    _step_supports_amp_scaling = True
    _rule_type: ClassVar[type[Rule]]
    _attributes: ClassVar[tuple[str, ...]] = ()
    """A subclass's own, which are pickled."""
    capturable = False
    """Whether the kernels read a tensor `lr` on a GPU at every step, and not only in a graph."""
    _own_loss_scale: Tensor | None = None

    def __init__(
        self,
        params: ParamsT,
        defaults: ParamGroup,
        *,
        set_grad_none: bool,
        master_weights: MasterWeights,
        moments: Moments,
        max_grad_norm: float | None,
        comm: Communicator | None,
    ) -> None:
        self.set_grad_none = set_grad_none
        self.master_weights = master_weights
        self.moments = moments
        self.max_grad_norm = max_grad_norm
        self._comm = comm
        self._loss_scale: Tensor | None = None
        self._start_afresh(steps=0)
        super().__init__(params, defaults)
        # Without ranks to broadcast to, waiting lets the caller first move or load the model.
        if comm is not None:
            self._current_engine()

    # What a rule's class supplies

    def _settings(self, group: ParamGroup) -> tuple[Any, ...]:
        """The values of the fields of `_rule_type`, as plain numbers."""
        raise NotImplementedError

    def _moments(self, group: ParamGroup) -> Mapping[str, State]:
        return {"exp_avg": "first_moment", "exp_avg_sq": "second_moment"}

    def _decays(self, param: Tensor) -> bool:
        return True

    def _options(self) -> dict[str, Any]:
        """The keywords of `fusestep.Optimizer`."""
        sharding = None if self._comm is None else Sharding(self._comm)
        return {"clip_norm": self.max_grad_norm, "sharding": sharding}

    def _need_of_whole_tensors(self) -> str | None:
        return None if self.max_grad_norm is None else "max_grad_norm"

    # Keeping the engine up to date

    def _start_afresh(self, steps: int) -> None:
        self._engine: Engine | None = None
        self._steps_at_start = steps
        self._lent: LentState | None = None
        self._notes: dict[Tensor, Entry] = {}
        # What the engine has been told. Holding the parameters keeps their ids from being reused.
        self._known_params: list[list[Tensor]] = []
        self._known_ids: list[list[int]] = []
        self._known_settings: list[tuple[Any, ...]] = []
        self._known_clip = self.max_grad_norm
        self._bound_rates: dict[int, Tensor] = {}
        self._frozen: list[Tensor] = []

    def _current_engine(self, binds_rates: bool = False) -> Engine:
        """With `binds_rates`, a tensor `lr` on the device is left for the kernels to read."""
        engine = self._engine
        ids = [list(map(id, group["params"])) for group in self.param_groups]
        if engine is not None and not self._follow(engine, ids):
            self._drop_engine(engine)
            engine = None
        if engine is None:
            engine = Engine(self._device(), self._options())
            engine.library.set_steps(self._steps_at_start)
            self._engine, self._known_clip = engine, self.max_grad_norm
        while len(self._known_ids) < len(ids):
            self._add_next_group(engine)
        if self._lent is not None:
            self._notes, self._lent = self._lent.give_back(engine), None
        if binds_rates or self._bound_rates or engine.was_captured:
            self._send_settings_and_rates(engine, binds_rates)
        elif (settings := list(map(self._settings, self.param_groups))) != self._known_settings:
            self._send_settings(engine, settings)
        return engine

    def _follow(self, engine: Engine, ids: list[list[int]]) -> bool:
        """False after a change that needs a new engine."""
        if ids[: len(self._known_ids)] != self._known_ids:
            return False
        if self._notes:  # a parameter that comes back has its state there
            added = self.param_groups[len(self._known_ids) :]
            if any(param in self._notes for group in added for param in group["params"]):
                return False
        if self._frozen and any(param.grad is not None for param in self._frozen):
            return False
        if self.max_grad_norm != self._known_clip:
            if self.max_grad_norm is None or self._known_clip is None:
                return False
            engine.library.set_clip_norm(self.max_grad_norm)
            self._known_clip = self.max_grad_norm
        return engine.follow_weights() and bool(engine.members or engine.device == self._device())

    def _drop_engine(self, engine: Engine) -> None:
        self._check_no_window("changing the parameters")
        entries = self.state
        self._start_afresh(engine.library.report().steps)
        self.state = entries

    def _device(self) -> torch.device:
        params = (param for group in self.param_groups for param in group["params"])
        served = (param.device for param in params if _tensors.is_served(param.device))
        return next(served, torch.device("cpu"))

    def _rule(self, settings: tuple[Any, ...]) -> Rule:
        return self._rule_type(**dict(zip(self._rule_type.__annotations__, settings, strict=True)))

    def _master(self) -> Master:
        if isinstance(self.master_weights, str):
            return self.master_weights
        return "float32" if self.master_weights else "none"

    def _describe(self, index: int, group: ParamGroup) -> Group:
        if group.get("maximize"):
            raise Error("maximize is not supported; negate the loss instead")
        rule = self._rule(self._settings(group))
        moments = group.get("moments", self.moments)
        return Group(f"group{index}", rule, master=self._master(), moments=moments)

    def _is_frozen(self, param: Tensor) -> bool:
        """Such a parameter gets no state. Ranks could not agree on when it thaws."""
        if not (param.is_floating_point() or param.is_complex()):
            return True
        has_state = self._lent is not None and self._lent.entries.get(param)
        is_trained = param.requires_grad or param.grad is not None or has_state
        return isinstance(param, torch.nn.Parameter) and not is_trained and self._comm is None

    def _add_next_group(self, engine: Engine) -> None:
        index = len(self._known_ids)
        group = self.param_groups[index]
        params = list(group["params"])
        first = sum(map(len, self._known_ids))
        names = group.get("param_names") or [f"param{first + k}" for k in range(len(params))]
        name_of = dict(zip(reversed(params), reversed(names), strict=True))
        members, frozen = [], []
        for param in dict.fromkeys(params):  # a tied weight may be listed twice
            if self._is_frozen(param):
                frozen.append(param)
                continue
            name, piece = name_of[param], None
            if self._comm is not None and _tensors.is_sharded(param):
                piece = _tensors.piece_of(name, param, self._comm)
            elif self._comm is not None and _tensors.is_dtensor(param):
                self._check_mean_over_ranks(name)
            elif need := self._need_of_whole_tensors():
                self._check_whole(name, param, need)
            moments = self._moments(group)
            members.append(Member(name, param, moments, self._master(), self._decays(param), piece))
        engine.add_group(self._describe(index, group), members)
        self._known_params.append(params)
        self._known_ids.append(list(map(id, params)))
        self._known_settings.append(self._settings(group))
        self._frozen += frozen

    def _send_settings(self, engine: Engine, settings: list[tuple[Any, ...]]) -> None:
        for index, (new, known) in enumerate(zip(settings, self._known_settings, strict=True)):
            if new[1:] != known[1:] or engine.was_captured:
                engine.library.set_rule(f"group{index}", self._rule(new))
            elif new[0] != known[0]:
                engine.library.set_learning_rate(f"group{index}", new[0])
            self._known_settings[index] = new

    def _send_settings_and_rates(self, engine: Engine, binds_rates: bool) -> None:
        """A graph repeats the settings that it captured, so after one everything is sent anew."""
        groups = list(self.param_groups)
        for index, group in enumerate(groups):
            rate = group["lr"]
            if binds_rates and _graphs.is_device_rate(rate, engine.device):
                groups[index] = group | {"lr": self._known_settings[index][0]}
                known = self._bound_rates.get(index)
                if known is None or known.data_ptr() != rate.data_ptr():
                    engine.library._handle.bind_learning_rate(f"group{index}", rate.detach())
                    self._bound_rates[index] = rate.detach()
            elif self._bound_rates.pop(index, None) is not None:
                engine.library._handle.bind_learning_rate(f"group{index}", None)
        if engine.was_captured and self.max_grad_norm is not None:
            engine.library.set_clip_norm(self.max_grad_norm)
        self._send_settings(engine, list(map(self._settings, groups)))

    def _check_whole(self, name: str, param: Tensor, need: str) -> None:
        if self._comm is None and _tensors.is_sharded(param):
            raise Error(
                f'tensor "{name}" is a sharded DTensor, so {need} would see one shard only; pass '
                "comm, an mpi4py communicator over the same ranks, or use PyTorch's own "
                "clip_grad_norm_ and torch.distributed.checkpoint"
            )

    def _check_mean_over_ranks(self, name: str) -> None:
        sharding = self._options()["sharding"]
        if sharding.reduction == "sum" and sharding.comm.Get_size() > 1:
            raise Error(
                f'tensor "{name}" is a replicated DTensor, whose gradient is already that of all '
                "ranks and would be summed again; pass is_grad_scaled_by_nranks=False"
            )

    def _check_no_window(self, action: str) -> None:
        calls = self._engine.library.report().window_calls if self._engine else 0
        if calls:
            raise Error(
                f"{action} would lose the {calls} calls of an open accumulation window; do it "
                "after the window's last step, or use save(path), which keeps the window"
            )

    def _check_group(self, index: int, group: ParamGroup) -> None:
        """Has the library check the settings at once, and raises as PyTorch does."""
        options = self._options()
        del options["sharding"]
        try:
            _native.check_settings(self._describe(index, group), options_of(**options))
        except Error as error:
            raise ValueError(str(error)) from None

    # torch.optim.Optimizer

    def add_param_group(self, param_group: ParamGroup) -> None:
        super().add_param_group(param_group)
        try:
            self._check_group(len(self.param_groups) - 1, param_group)
            if self._engine is not None and self._comm is not None:
                self._current_engine()
        except Exception:
            self.param_groups.pop()
            raise

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Without an argument, the constructor's `set_grad_none` decides."""
        if not (self.set_grad_none if set_to_none is None else set_to_none):
            super().zero_grad(set_to_none=False)
            return
        for group in self.param_groups:
            for param in group["params"]:
                param.grad = None

    def step(self, closure: Closure | None = None, *retired: Any, **keywords: Any) -> Any:
        """Also takes Apex's `grad_scaler`, unnamed here because GradScaler warns of the name."""
        # PyTorch's wrapper for hooks and profilers would take a fifth of a small model's step.
        is_watched = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or profiler._is_profiler_enabled
        )
        try:
            if is_watched and type(self).step is FusedOptimizer.step:  # a subclass's is wrapped
                arguments: tuple[Any, ...] = (
                    () if closure is None and not retired else (closure, *retired)
                )
                watched = Optimizer.profile_hook_step(FusedOptimizer._step)
                return watched(self, *arguments, **keywords)
            return self._step(closure, *retired, **keywords)
        except BaseException:
            # GradScaler removes these only after a step that succeeds, and would square the scale.
            for name in "grad_scale", "found_inf":
                self.__dict__.pop(name, None)
            raise

    step.hooked = True  # type: ignore[attr-defined]

    def _step(
        self,
        closure: Closure | None = None,
        grads: object = None,
        output_params: object = None,
        scale: object = None,
        grad_norms: object = None,
        grad_scaler: GradScaler | None = None,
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
        device = self._engine.device if self._engine else self._device()
        if _tensors.is_capturing(device):
            engine = self._engine_for_capture(grad_scaler)
        else:
            on_gpu = device.type != "cpu"
            engine = self._current_engine(self.capturable and on_gpu and self._comm is None)
        if grad_scaler is None and self._loss_scale is None and "found_inf" not in self.__dict__:
            engine.step(None, None)
        else:
            self._scaled_step(engine, grad_scaler)
        return loss

    def _engine_for_capture(self, scaler: GradScaler | None) -> Engine:
        """Refuses what a graph cannot hold, before anything has gone into it."""
        engine = self._engine
        ids = [list(map(id, group["params"])) for group in self.param_groups]
        if engine is None or ids != self._known_ids:
            _graphs.refuse("a first step, which allocates the state", _graphs.STEP_FIRST)
        if self._lent is not None and self._lent.has_edits(engine):
            _graphs.refuse("an edit of optimizer.state", _graphs.STEP_FIRST)
        if self._comm is not None:
            _graphs.refuse("a step with comm, which waits for MPI", "step outside the graph")
        scales = self._loss_scale, self.__dict__.get("grad_scale"), self.__dict__.get("found_inf")
        _graphs.check_scaling(engine, scales, scaler is not None)
        for index, group in enumerate(self.param_groups):
            _graphs.check_group(index, group, engine.device)
        engine.was_captured = True
        engine.read_by_graphs += [self._loss_scale, *(group["lr"] for group in self.param_groups)]
        return self._current_engine(binds_rates=True)

    def _scaled_step(self, engine: Engine, scaler: GradScaler | None) -> None:
        scale, overflow = self.__dict__.get("grad_scale"), self.__dict__.get("found_inf")
        if self._loss_scale is not None:
            if scaler is not None or overflow is not None:
                raise Error("a GradScaler has its own scale; first call set_loss_scale(None)")
            scale = self._loss_scale
        elif scaler is not None and overflow is None:
            scale, overflow = _scaler.scale_and_overflow(scaler, self)
        # For a rank without gradients, the scaler's flag is a plain 0.
        scale, overflow = (
            value.detach().to(engine.device) if torch.is_tensor(value) else None
            for value in (scale, overflow)
        )
        engine.step(scale, overflow)
        sees_more = self._comm is not None or engine.accumulates
        if sees_more and (scaler := scaler or _scaler.calling_scaler()):
            _scaler.tell_outcome(scaler, self, engine.library.report())

    @property
    def state(self) -> defaultdict[Tensor, Any]:
        """A copy that lasts until the next step, which takes up edits. Collective with `comm`."""
        if self._lent is not None and self._engine and self._lent.is_stale(self._engine):
            self._notes, self._lent = self._lent.give_back(self._engine), None
        if self._lent is None:
            lent = LentState({param: dict(notes) for param, notes in self._notes.items()})
            if self._engine is not None:
                self._engine.follow_weights()  # a remainder's master is read from its weight
                lent.fill_from(self._engine)
            self._lent = lent
        return self._lent.entries

    @state.setter
    def state(self, entries: Mapping[Tensor, Entry]) -> None:
        self._lent = LentState(entries)

    def _steps(self) -> int:
        return self._engine.library.report().steps if self._engine else self._steps_at_start

    def state_dict(self) -> dict[str, Any]:
        """In the form of `torch.optim.AdamW`, with Apex's step for each group."""
        self._check_no_window("state_dict")
        with self.register_state_dict_post_hook(lambda _, saved: self._complete(saved), True):
            saved: dict[str, Any] = super().state_dict()
        return saved

    def _complete(self, saved: dict[str, Any]) -> None:
        for group in saved["param_groups"]:
            entries = (saved["state"].get(index, {}) for index in group["params"])
            group["step"] = max((int(entry.get("step", 0)) for entry in entries), default=0)
            group["fusestep_steps"] = self._steps()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes the state of PyTorch's Adam and AdamW, of Apex and of DeepSpeed."""
        with self.register_load_state_dict_pre_hook(lambda _, saved: self._translate(saved)):
            super().load_state_dict(state_dict)

    def _translate(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Checks everything before anything changes."""
        sizes = [len(group["params"]) for group in saved["param_groups"]]
        if sizes != [len(group["params"]) for group in self.param_groups]:
            return saved  # PyTorch has the words for that
        groups, entries = [], {}
        for index, own in enumerate(self.param_groups):
            group = own | saved["param_groups"][index]
            step = group.pop("step", 0)
            self._check_group(index, group | {"params": own["params"]})
            required = list(self._moments(group))[:2]
            for key, param in zip(group["params"], own["params"], strict=True):
                if entry := saved["state"].get(key):
                    entries[key] = _state.sealed_entry(key, param, entry, step, required)
            groups.append(group)
        return saved | {"state": entries, "param_groups": groups}

    def __getstate__(self) -> dict[str, Any]:
        self._check_no_window("pickling")
        shared = "set_grad_none", "master_weights", "moments", "max_grad_norm"
        names = (*shared, "_comm", "_loss_scale", *self._attributes)
        own = {name: getattr(self, name) for name in names}
        own |= {"steps": self._steps(), "fusestep_version": _PICKLE_VERSION}
        return super().__getstate__() | own

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Ends both unpickling and `load_state_dict`."""
        state = dict(state)
        if (version := state.pop("fusestep_version", _PICKLE_VERSION)) > _PICKLE_VERSION:
            raise Error(
                f"the pickle has version {version}, newer than this FuseStep's, which is "
                f"{_PICKLE_VERSION}"
            )
        entries = {
            param: entry.entry if isinstance(entry, _state.Sealed) else entry
            for param, entry in state.pop("state").items()
        }
        counts = [group.pop("fusestep_steps", None) for group in state["param_groups"]]
        steps = state.pop("steps", counts[0])
        if steps is None:
            steps = max((int(entry.get("step", 0)) for entry in entries.values()), default=0)
        super().__setstate__(state)
        self._start_afresh(steps)
        self.state = entries

    # FuseStep's own

    def report(self) -> Report:
        """What the latest step did. Waits for it."""
        # Stays local: building the engine is collective.
        report = Report("none", False, 0, 0, 0, 0.0, 1.0, False, None, {})
        if self._engine is not None:
            report = self._engine.library.report()
        report = dataclasses.replace(report, steps=self._steps())
        if self._loss_scale is None:
            return report
        return dataclasses.replace(report, loss_scale=float(self._loss_scale))

    def set_step(self, count: int) -> None:
        """Sets the optimizer's and every parameter's count of updates."""
        engine = self._current_engine()
        engine.library.set_steps(count)
        for member in engine.members:
            engine.library.set_step_count(member.name, count)

    def set_loss_scale(self, scale: float | Tensor | None) -> None:
        """Steps divide gradients by this, and skip on overflow. A tensor is read at each step."""
        if scale is None or isinstance(scale, Tensor):
            self._loss_scale = scale
        elif 0 < scale < math.inf:
            # Always the same tensor, since a graph goes on reading the one that it captured.
            device, own = self._device(), self._own_loss_scale
            if own is None or own.device != device:
                with torch.inference_mode(False):
                    own = torch.empty((), dtype=torch.float64, device=device)
            self._loss_scale = self._own_loss_scale = own.fill_(scale)
        else:
            raise ValueError(f"the loss scale is {scale}, expected a finite number above 0")

    def _engine_for_file(self, call: str) -> Engine:
        engine = self._current_engine()
        for member in engine.members:
            self._check_whole(member.name, member.param, call)
        return engine

    def save(self, path: _checkpoint.Location) -> SaveResult:
        """Writes the trained weights, their state and the groups' settings to one HDF5 file."""
        values: dict[str, _checkpoint.Value] = {
            "torch.param_groups": _state.groups_to_text(self.param_groups)
        }
        if self._loss_scale is not None:
            values["torch.loss_scale"] = float(self._loss_scale)
        engine = self._engine_for_file("save")
        if engine.window_scale is not None:
            values["torch.window_scale"] = engine.window_scale
        return _checkpoint.save(engine.library, path, values=values)

    def load(
        self, path: _checkpoint.Location, *, allow_missing: bool = False, allow_extra: bool = False
    ) -> LoadResult:
        """Reads what `save` wrote, on any number of ranks, into the model and this optimizer."""
        engine = self._engine_for_file("load")
        result = _checkpoint.load(
            engine.library,
            path,
            keep_settings=True,
            allow_missing=allow_missing,
            allow_extra=allow_extra,
        )
        engine.count_writes([member.param for member in engine.members])
        if result.loaded:
            engine.accumulates |= engine.library.report().window_calls > 0
            window_scale = result.values.get("torch.window_scale")
            engine.window_scale = None if window_scale is None else float(window_scale)
        if "torch.param_groups" in result.values:
            _state.restore_groups(self.param_groups, str(result.values["torch.param_groups"]))
        if "torch.loss_scale" in result.values:
            scale = float(result.values["torch.loss_scale"])
            if self._loss_scale is None:
                self.set_loss_scale(scale)
            else:
                self._loss_scale.detach().fill_(scale)
        return result
