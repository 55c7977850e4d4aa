# SPDX-License-Identifier: Apache-2.0
"""Keeps an Engine up to date with the optimizer's `param_groups` and `state`, which users edit."""

import gc
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, ClassVar, TypeVar, cast

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer

from .. import Error, Group, Rule, Sharding, _native, _ranks
from .._settings import Master, Moments, MpiCommunicator
from . import _graphs, _group_steps, _groups, _interrupts, _names, _stacks, _state_dict, _tensors
from ._blocks import block_of
from ._captured_groups import Capture, CapturedGroup
from ._data_parallel import RankChecks
from ._engine import Engine, EngineGroup
from ._formats import MASTER_KEY
from ._groups import ParamGroup, Settings
from ._known_groups import KnownGroups
from ._masters import MasterGroups
from ._member import Entries, Entry, Member, keys_of


@dataclass(eq=False)
class Internals:
    """All that an optimizer changes about itself. It is one object because wrappers such as
    Lightning's pass on the reading of an attribute, but not its assignment."""

    state: Entries = field(default_factory=lambda: defaultdict(dict))
    engine: Engine | None = None
    steps: int = 0
    """The optimizer's count while it has no engine."""
    noise_keys: dict[Tensor, int] = field(default_factory=dict)
    """Those of `Engine.noise_keys` that wait for an engine."""
    run: _native.Run = field(default_factory=_native.Run)
    loan: _state_dict.Loan | None = None
    consolidated: _state_dict.Consolidation | None = None
    """Whole entries from `consolidate_state_dict`, until the state may have changed."""
    names: dict[Tensor, str] = field(default_factory=dict)
    """The names that parameters have taken from a checkpoint."""
    limits: dict[Tensor, dict[str, Tensor]] = field(default_factory=dict)
    checks: RankChecks | None = None
    scaler_has_asked: bool = False
    """Whether a GradScaler has set out to call `step`, and not done so."""
    masters: MasterGroups | None = None
    has_stepped: bool = False
    """Whether the latest `step` has finished its part with the other ranks."""
    known: KnownGroups | None = None
    loss_scale: Tensor | None = None
    own_loss_scale: Tensor | None = None
    listed: set[int] = field(default_factory=set)
    """The ids of the parameters that `add_param_group` has seen."""
    retired: list[Engine] = field(default_factory=list)
    """Former engines that were captured. A replay still reads their memory."""


_Method = TypeVar("_Method", bound=Callable[..., Any])


def collective(method: _Method) -> _Method:
    """Makes a method raise its errors on all ranks, including errors about its arguments. A
    constructor finds the ranks through its keyword `comm`."""

    @wraps(method)
    def marked(self: "TrackingOptimizer", *arguments: Any, **keywords: Any) -> Any:
        is_built = method.__name__ != "__init__"
        with self._collective_call() if is_built else _ranks.raising_on_all(keywords.get("comm")):
            return method(self, *arguments, **keywords)

    return cast(_Method, marked)


@contextmanager
def without_collections() -> Iterator[None]:
    """Making the records of many tensors would start the garbage collector again and again."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


class TrackingOptimizer(Optimizer):
    _internals: Internals
    _comm: MpiCommunicator | None
    _overlap: bool | str
    _seed: int
    _check_ranks: bool
    _counts_in_groups: ClassVar[bool] = True
    """Whether each group shows a `step`, as in Apex."""
    _words: ClassVar[Mapping[str, str]] = {}
    """Where its names for the library's settings differ from those of the other classes."""
    capturable = False
    """Whether the kernels read a tensor `lr` on a GPU at every step, and not only in a graph."""
    master_weights: Any
    moments: Moments
    max_grad_norm: float | None

    # What a rule's class supplies

    def _rules(self, group: ParamGroup, lr: float) -> tuple[Rule, ...]:
        raise NotImplementedError

    def _rule_of(self, param: Tensor, settings: Settings) -> int:
        return 0

    def _decays(self, param: Tensor) -> bool:
        return True

    def _options(self) -> dict[str, Any]:
        """The keywords of `fusestep.Optimizer`."""
        sharding = None if self._comm is None else Sharding(self._comm, overlap=bool(self._overlap))
        return {"clip_norm": self.max_grad_norm, "seed": self._seed, "sharding": sharding}

    def _need_of_whole_tensors(self) -> str | None:
        return None

    # Settings

    def _settings(self, group: ParamGroup, lr: float) -> Settings:
        if group.get("differentiable"):
            _groups.refuse_differentiable()
        for key in group.keys() & _groups.OPTIMIZERS_KEYS:
            if key != "max_grad_norm" or group[key] != self.max_grad_norm:
                raise Error(
                    f"a group has {key}={group[key]!r}, which holds for all groups at once; give "
                    "it to the optimizer instead"
                )
        return Settings(
            self._rules(group, lr),
            bool(group.get("maximize")),
            _groups.average_of(group.get("average")),
            _groups.master_of(group.get("master_weights", self.master_weights)),
            group.get("moments", self.moments),
            group.get("use_muon"),
            _groups.bounds_of(group),
            _groups.matrices_of(group),
        )

    def _settings_between_steps(self, group: ParamGroup) -> Settings:
        return self._settings(group, _groups.rate_between_steps(group))

    def set_loss_scale(self, scale: float | Tensor | None) -> None:
        """Makes each step divide the gradients by `scale`, and skip on overflow. A tensor is read
        again at each step. None turns this off."""
        internals = self._internals
        if scale is None or isinstance(scale, Tensor):
            internals.loss_scale = scale
        elif 0 < scale < math.inf:
            # Always the same tensor, since a graph goes on reading the one that it captured.
            device, own = self._device(), internals.own_loss_scale
            if own is None or own.device != device:
                with torch.inference_mode(False):
                    own = torch.empty((), dtype=torch.float64, device=device)
            internals.loss_scale = internals.own_loss_scale = own.fill_(scale)
        else:
            raise ValueError(f"the loss scale is {scale}, expected a finite number above 0")

    def _checked_settings(self, index: int, group: ParamGroup, lr: float) -> Settings:
        """Returns a group's settings, or raises ValueError for a bad one, as PyTorch does."""
        options = self._options()
        del options["sharding"]
        try:
            settings = self._settings(group, lr)
            _groups.check_ranges(index, settings, options)
        except Error as error:
            _names.reword(error, self._words)
            raise ValueError(str(error)) from None
        return settings

    # The engine

    @property
    def _engine(self) -> Engine | None:
        return self._internals.engine

    @property
    def _counting_groups(self) -> list[ParamGroup]:
        return self.param_groups if self._counts_in_groups else []

    @contextmanager
    def _collective_call(self) -> Iterator[None]:
        try:
            if self._comm is None:
                yield
                return
            handle = self._native_handle
            with _interrupts.put_off(handle), _ranks.raising_on_all(self._comm, handle):
                yield
        except Error as error:
            _names.reword(error, self._words)
            raise

    def _native_handle(self) -> _native.Handle | None:
        return None if self._engine is None else self._engine._library._handle

    def _engine_for_step(self, device: torch.device) -> Engine:
        internals = self._internals
        engine, known = internals.engine, internals.known
        if (
            engine is not None
            and known is not None
            and internals.loan is None
            and known.take_rates(self.__dict__)
            and engine.is_ready(internals.state)
        ):
            return engine
        binds_rates = self.capturable and device.type != "cpu" and self._comm is None
        with without_collections():
            return self._follow_edits(self._current_engine(True, binds_rates))

    def _follow_edits(self, engine: Engine) -> Engine:
        internals = self._internals
        # The short cut of `_engine_for_step` is not for a sharded optimizer, whose ranks must make
        # the same calls.
        # The other cases here have work to do at every step.
        if not (
            self._comm is not None
            or engine.was_captured
            or any(group.bound_rate is not None for group in engine.groups)
        ) and KnownGroups.can_follow(self.param_groups):
            masters = [] if internals.masters is None else internals.masters.groups
            internals.known = KnownGroups(self.__dict__, self.param_groups, engine, masters)
        return engine

    def _current_engine(self, for_step: bool = False, binds_rates: bool = False) -> Engine:
        """With `binds_rates`, a tensor `lr` on the device is left for the kernels to read."""
        internals, groups = self._internals, self.param_groups
        internals.known = None
        self._follow_captured_groups()
        if internals.engine is not None:
            internals.engine.wait_for_weights()
        self._end_loan()
        if internals.masters is not None:
            self._assign_masters(internals.masters.assignments())
        rates = self._device_rates(binds_rates)
        settings, known = [], {}
        for index, group in enumerate(groups):
            if (identity := _groups.identity_of(group)) not in known:
                lr = (
                    0.0
                    if index in rates
                    else float(group["lr"])
                    if for_step
                    else _groups.rate_between_steps(group)
                )
                known[identity] = self._settings(group, lr)
            settings.append(known[identity])

        engine = internals.engine
        if engine is not None and not self._can_keep(engine, settings):
            self._drop_engine(engine)
            engine = None
        if engine is None:
            engine = Engine(self._device(), self._options(), self._overlap == "weights")
            engine.library._handle.join(internals.run)
            engine.library.set_steps(internals.steps)
            internals.engine = engine
        if len(engine.groups) < len(groups):
            self._add_groups(engine, settings)
        # After Ctrl-C, some ranks' schedulers may be ahead, and a save must still work.
        if for_step or self._comm is None:
            self._send_settings(engine, settings, rates)
        engine.take_state(internals.state, for_step)
        _group_steps.take_edits(self._counting_groups, engine, internals.state)
        if internals.masters is not None:
            self._show_masters(engine)
        return engine

    def _device_rates(self, binds_rates: bool) -> dict[int, Tensor]:
        if not binds_rates:
            return {}
        device = self._device()
        rates = enumerate(group["lr"] for group in self.param_groups)
        return {index: rate for index, rate in rates if _graphs.is_device_rate(rate, device)}

    def _send_settings(
        self, engine: Engine, settings: Sequence[Settings], rates: dict[int, Tensor]
    ) -> None:
        if self.max_grad_norm is not None and (
            engine.was_captured or self.max_grad_norm != engine.clip_norm
        ):
            engine.library.set_clip_norm(self.max_grad_norm)
            engine.clip_norm = self.max_grad_norm
        for index, (group, new) in enumerate(zip(engine.groups, settings, strict=True)):
            if rates or group.bound_rate is not None:
                engine.bind_rate(index, rates.get(index))
            if engine.was_captured or (new is not group.settings and new != group.settings):
                engine.send_settings(index, new)

    def _can_keep(self, engine: Engine, settings: Sequence[Settings]) -> bool:
        engine.index_groups()
        known = self.param_groups[: len(engine.groups)]
        if [list(map(id, group["params"])) for group in known] != engine.ids:
            return False
        if engine.frozen and any(param.grad is not None for param in engine.frozen):
            return False
        if (self.max_grad_norm is None) != (engine.clip_norm is None):
            return False
        for group, new in zip(engine.groups, settings, strict=False):
            if new != group.settings and new.form() != group.settings.form():
                return False
        if not engine.members and engine.device != self._device():
            return False
        return engine.follow_weights(self._internals.state)

    def _drop_engine(self, engine: Engine) -> None:
        """Discards the engine, after gathering its shards, which the next one may cut elsewhere."""
        self._check_is_settled("changing the parameters")
        _group_steps.note_edits_in_place(self._counting_groups, engine)
        state = self._internals.state
        for param, entry in self._gathered(engine, True).items():
            state[param].clear()
            state[param].update(entry)
        self._internals.steps = engine.library.report().steps
        self._internals.noise_keys = self._noise_keys()
        self._retire_engine()
        self._internals.engine = self._internals.known = None

    def _gathered(self, engine: Engine, keeps: bool) -> dict[Tensor, Entry]:
        """Returns whole entries for the shards that the engine has bound. Collective."""
        state, members = self._internals.state, [each for each in engine.members if each.is_cut]
        if not members:
            return {}
        # A parameter that was replaced, or whose entry was edited, keeps what the caller gave it.
        is_shard = [engine.live.holds(each, state) for each in members]
        differ = engine.library._handle.merge_bits("gathering", [1 + each for each in is_shard])
        if 3 in differ:
            raise Error(
                f"the state of {members[differ.index(3)].what} was replaced on some ranks only"
            )
        return {
            member.param: engine.gathered(member, state[member.param], keeps)
            for member, flag in zip(members, is_shard, strict=True)
            if flag
        }

    def _rebuild_engine(self) -> None:
        with self._collective_call():
            if self._engine is not None:
                self._drop_engine(self._current_engine())

    def _rename(self, names: dict[Tensor, str]) -> None:
        self._rebuild_engine()
        self._internals.names = names

    def _names_of_params(self) -> dict[Tensor, tuple[str, str | None]]:
        """Each parameter's name in the library, and the one that the optimizer was given."""
        found: dict[Tensor, tuple[str, str | None]] = {}
        taken, first = self._internals.names, 0
        for group in self.param_groups:
            params, given = group["params"], group.get("param_names", ())
            for place, param in enumerate(params):
                name = given[place] if len(given) == len(params) else None
                found.setdefault(param, (taken.get(param) or name or f"param{first + place}", name))
            first += len(params)
        return found

    def _check_is_settled(self, action: str) -> None:
        if self._engine is None:
            return
        self._check_averages_are_out(action)
        if calls := self._engine.window_calls():
            raise Error(
                f"{action} would lose the {calls} calls of an open accumulation window; do it "
                "after the window's last step, or use save(path), which keeps the window"
            )

    def _check_averages_are_out(self, action: str) -> None:
        if self._engine is not None and self._engine.averages_are_in:
            raise Error(
                f"{action} is refused while the averages are swapped in; call swap_averages again "
                "first"
            )

    def _device(self) -> torch.device:
        params = (param for group in self.param_groups for param in group["params"])
        served = (param.device for param in params if _tensors.is_served(param.device))
        return next(served, torch.device("cpu"))

    def _steps(self) -> int:
        return self._engine.library.report().steps if self._engine else self._internals.steps

    def _noise_keys(self) -> dict[Tensor, int]:
        return self._internals.noise_keys | (self._engine.noise_keys() if self._engine else {})

    def _add_groups(self, engine: Engine, settings: Sequence[Settings]) -> None:
        """Adds all new groups in one call, since a call's time grows with the tensors so far."""
        added = self.param_groups[len(engine.groups) :]
        is_shared = self._comm is not None and self._comm.Get_size() > 1
        _stacks.check_sees_enough(
            (param for group in added for param in group["params"]),
            self._need_of_whole_tensors(),
            "max_grad_norm" if self.max_grad_norm is not None else "comm" if is_shared else None,
        )
        groups, described, names = [], [], self._names_of_params()
        for index, group in enumerate(added, len(engine.groups)):
            parts = settings[index].describe(index, group["params"])
            groups.append(self._make_group(engine, group, settings[index], parts, names))
            described += parts
        known = len(engine.members)
        engine.add_groups(groups, described)
        if self._check_ranks and is_shared:
            self._internals.checks = self._internals.checks or RankChecks()
            self._internals.checks.follow(engine.members)
        if waiting := self._internals.noise_keys:
            keys = [waiting.get(member.param, 0) for member in engine.members[known:]]
            engine.library._handle.set_noise_keys(known, keys)

    def _make_group(
        self,
        engine: Engine,
        group: ParamGroup,
        settings: Settings,
        parts: list[Group],
        names: Mapping[Tensor, tuple[str, object]],
    ) -> EngineGroup:
        params, members, frozen = list(group["params"]), [], []
        distinct = dict.fromkeys(params)  # a tied weight may be listed twice
        for part, described in enumerate(parts):
            for param in distinct:
                if self._rule_of(param, settings) != part:
                    continue
                if self._is_frozen(param):
                    frozen.append(param)
                    continue
                keys = keys_of(param, settings, part)
                members.append(self._make_member(names[param][0], param, keys, described.master))
                members[-1].add_to(
                    described, settings.matrices, self._internals.limits.get(param, {})
                )
        count = None
        # Apex's capturable form has a tensor. On a GPU, reading a number would wait for the step.
        if self._counts_in_groups and (
            engine.groups[0].count is not None
            if engine.groups
            else (self.capturable or engine.device.type != "cpu")
        ):
            with torch.inference_mode(False):
                count = torch.zeros(1, dtype=torch.int64, device=engine.device)
        sent = settings._replace(maximize=False) if settings.maximize else settings
        return EngineGroup(params, members, frozen, sent, count)

    def _make_member(
        self, name: str, param: Tensor, keys: dict[str, str], master: Master
    ) -> Member:
        block, comm = None, self._comm
        holders = 1 if comm is None else comm.Get_size()
        if comm is not None and _tensors.is_dtensor(param):
            if _tensors.is_sharded(param):
                block = block_of(name, param, holders)
                holders //= block.total
            if holders > 1:
                self._check_mean_over_ranks(name)
        elif self.max_grad_norm is not None or self._need_of_whole_tensors():
            self._check_whole(name, param, self._need_of_whole_tensors() or "max_grad_norm")
        return Member(name, param, keys, master, self._decays(param), block, holders > 1)

    def _is_frozen(self, param: Tensor) -> bool:
        """Whether to keep a parameter out of the library. With `comm`, one that could be trained
        later is put in at once, since the ranks might not unfreeze it in the same step."""
        if not (param.is_floating_point() or param.is_complex()):
            return True
        if param.requires_grad or param.grad is not None or self._internals.state.get(param):
            return False
        return isinstance(param, torch.nn.Parameter) and self._comm is None

    def _check_whole(self, name: str, param: Tensor, need: str) -> None:
        if self._comm is None and _tensors.is_sharded(param):
            raise Error(
                f'tensor "{name}" is a sharded DTensor, so {need} would see one shard only; pass '
                "comm, a process group or communicator of the same ranks, or use PyTorch's own "
                "clip_grad_norm_ and torch.distributed.checkpoint"
            )

    def _check_mean_over_ranks(self, name: str) -> None:
        if self._options()["sharding"].reduction == "sum":
            raise Error(
                f'tensor "{name}" is a replicated DTensor, whose gradient is already that of all '
                "ranks and would be summed again; pass is_grad_scaled_by_nranks=False"
            )

    # Graphs

    def forget_graphs(self) -> None:
        """Gives up the graphs that have captured `step`, so that any setting can change again. A
        later replay of one changes nothing, and the next `report` or save raises an error."""
        if self._engine is not None:
            self._engine.end_graphs()

    def _retire_engine(self) -> None:
        """Call it before the engine is replaced."""
        if self._engine is not None and self._engine.was_captured:
            self._engine.end_graphs()
            self._internals.retired.append(self._engine)

    def _guard_groups(self, engine: Engine, rates: dict[int, Tensor]) -> None:
        groups = [
            group if isinstance(group, CapturedGroup) else CapturedGroup(group)
            for group in self.param_groups
        ]
        engine.captured_groups = groups
        for index, group in enumerate(groups):
            group.capture = Capture(index, group, self._settings, rates)
        self.param_groups[:] = groups

    def _catch_up_groups(self) -> None:
        for group in self.param_groups:
            if isinstance(group, CapturedGroup):
                group.catch_up()

    def _follow_captured_groups(self) -> None:
        captured = self._engine.captured_groups if self._engine else ()
        if captured and list(map(id, captured)) != list(map(id, self.param_groups)):
            self.forget_graphs()
        self._catch_up_groups()

    def _check_graphs(self) -> None:
        """Raises if a replay has missed a change, or was of a former engine. It may wait."""
        self._follow_captured_groups()
        for engine in self._internals.retired:
            engine.library.report()

    # State

    @property  # type: ignore[override]
    def state(self) -> Entries:
        """Each parameter's state, as it is stored. You may edit it. `read_state` gives the values
        of 8-bit moments, remainders and shards."""
        return self._internals.state

    @state.setter
    def state(self, entries: Entries) -> None:
        self._check_averages_are_out("replacing the state")
        self._end_loan()
        self._internals.state, self._internals.known = entries, None

    def _end_loan(self) -> None:
        """Call it before the state changes."""
        internals = self._internals
        internals.consolidated = None
        if internals.loan is not None:
            internals.loan.end()
            internals.loan = None

    def _assign_masters(self, assignments: Sequence[tuple[Tensor, Tensor | None]]) -> None:
        """Puts masters into the state. Parameters that need no master are ignored."""
        if not assignments:
            return
        have_one = {
            id(param)
            for group in self.param_groups
            for settings in [self._settings_between_steps(group)]
            for param in group["params"]
            if MASTER_KEY in keys_of(param, settings, 0)
        }
        state = self.state
        for param, master in assignments:
            if id(param) in have_one and master is not None:
                state.setdefault(param, {})[MASTER_KEY] = master
            elif id(param) in have_one:
                state.get(param, {}).pop(MASTER_KEY, None)

    def _show_masters(self, engine: Engine) -> None:
        internals = self._internals
        assert internals.masters is not None
        # All get state, since frameworks take any entry for a sign that all have one.
        if engine.live.without_state and any(MASTER_KEY in each.keys for each in engine.members):
            engine.bind(internals.state, lambda _: True)
        wanted = [group.settings.master not in (None, "none") for group in engine.groups]
        internals.masters.show(self.param_groups, internals.state, wanted)
