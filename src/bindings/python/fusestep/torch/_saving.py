# SPDX-License-Identifier: Apache-2.0
"""The three ways to keep an optimizer: `state_dict`, pickling and HDF5 files."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from .. import Error, LoadResult, SaveResult, Sgd, _checkpoint, _native
from . import (
    _checkpoints,
    _files,
    _group_steps,
    _groups,
    _interrupts,
    _stacks,
    _state_dict,
    _tensors,
)
from ._engine import Engine
from ._formats import MASTER_KEY, SHARD_KEY
from ._groups import SHOWN_KEY, ParamGroup
from ._member import AVERAGE_KEY, Entry, count_tensor
from ._tracking import Internals, TrackingOptimizer, collective

_PICKLE_VERSION = 2
_SHARED_ATTRIBUTES = (
    "set_grad_none",
    "master_weights",
    "moments",
    "max_grad_norm",
    "_comm",
    "_overlap",
    "_seed",
    "_check_ranks",
)
_SET_COUNT_KEY = "fusestep_set_count"
"""Carries a group's step count through PyTorch's `load_state_dict`, when that count must replace
those of the group's tensors."""
_NOISE_KEY = "fusestep_noise_keys"
"""Carries a group's keys for stochastic rounding in the same way."""


class SavingOptimizer(TrackingOptimizer):
    _attributes: ClassVar[tuple[str, ...]] = ()
    """The attributes that a subclass adds to a pickle."""

    def _note_on(self, group: ParamGroup) -> int | None:
        """Stands for a saved group's settings that the first release lacked."""
        return None

    def _take_note(self, group: ParamGroup, params: list[Tensor], note: int | None) -> None:
        """Sets them in a group that we saved. Without a note, it is from that release."""

    def _take_all_edits(self, action: str) -> None:
        """Involves no other rank."""
        self._check_graphs()
        self._check_is_settled(action)
        internals = self._internals
        if internals.loan is not None:
            internals.loan.take_edits()
        if internals.masters is not None:
            self._assign_masters(internals.masters.assignments())
        if internals.engine is not None:
            internals.engine.wait_for_weights()
            _group_steps.note_edits_in_place(self._counting_groups, internals.engine)
        if self._comm is None and _group_steps.edits(self._counting_groups):
            self._current_engine()

    # state_dict

    @collective
    def consolidate_state_dict(self, to: int | None = 0) -> None:
        """With `comm`, gathers the state into the host memory of rank `to`, or with None of every
        rank. Until the state changes, `state_dict` there holds the whole state."""
        if self._comm is None:
            return
        if to is not None and not 0 <= to < self._comm.Get_size():
            raise Error(f"to is {to}, expected a rank of comm, or None")
        self._agree_to_save()
        self._check_is_settled("consolidate_state_dict")
        keeps = to in (None, self._comm.Get_rank())
        entries = self._gathered(self._current_engine(), keeps)
        for param, entry in self._internals.state.items():
            if _tensors.is_dtensor(param):
                entries[param] = _state_dict.of_whole_mesh(param, entries.get(param, entry))
        self._internals.consolidated = _state_dict.Consolidation(
            entries if keeps else {}, _state_dict.versions_of(self._internals.state)
        )

    def state_dict(self) -> dict[str, Any]:
        """Returns the state in PyTorch's format, with masters and averages. It shares the memory of
        the live state, and gets a copy if you still hold it at the next step."""
        self._take_all_edits("state_dict")
        with self.register_state_dict_post_hook(lambda _, saved: self._complete(saved), True):
            saved: dict[str, Any] = super().state_dict()
        return saved

    @torch.inference_mode(False)
    def _lent_entries(self) -> dict[Tensor, Entry]:
        internals, engine = self._internals, self._engine
        loan = internals.loan = internals.loan or _state_dict.Loan()
        members, counts = {}, {}
        if engine is not None:
            members = engine.member_of
            counts = dict(zip(members, engine.library._handle.step_counts(), strict=True))
        lent, whole = {}, internals.consolidated
        if whole is not None and whole.versions != _state_dict.versions_of(internals.state):
            whole = internals.consolidated = None
        for param, entry in internals.state.items():
            if not (torch.is_tensor(param) and isinstance(entry, dict)):
                continue
            entry = entry if whole is None else whole.entries.get(param, entry)
            weight = (
                members[param].weight
                if SHARD_KEY in entry and param in members
                else _tensors.local(param).detach()
            )
            lent[param] = loan.lend(
                param, entry, weight, members[param].block_arrays if param in members else {}
            )
            if whole is not None:
                _state_dict.leave_shards_to_keeper(lent[param])
            if "step" in entry:
                lent[param]["step"] = _state_dict.exact_step(lent[param]["step"], counts.get(param))
        if engine is not None and engine.was_captured:  # a replay gives no warning
            loan.end()
        return lent

    def _complete(self, saved: dict[str, Any]) -> None:
        state, lent, noise_keys, steps = (
            saved["state"],
            self._lent_entries(),
            self._noise_keys(),
            self._steps(),
        )
        assigned = _group_steps.edits(self._counting_groups)
        for index, (group, own) in enumerate(
            zip(saved["param_groups"], self.param_groups, strict=True)
        ):
            for key, param in zip(group["params"], own["params"], strict=True):
                if key in state and param in lent:
                    state[key] = lent[param]
                    # With comm, even a frozen parameter has state.
                    if self._comm is not None and not (
                        param.requires_grad or state[key].get("step", 1)
                    ):
                        del state[key]
            _state_dict.complete_group(group)
            if self._counts_in_groups:
                largest = _state_dict.largest_count(state.get(key, {}) for key in group["params"])
                group["step"], group[SHOWN_KEY] = assigned.get(index, largest), steps
                if self.capturable:  # Apex's capturable kernels read the step from the device
                    group["step"] = torch.tensor([group["step"]], device=self._device()).int()
            # They share a key with the count, for the reason that `complete_group` gives.
            if noise_keys and any(keys := [noise_keys.get(param, 0) for param in own["params"]]):
                group[SHOWN_KEY] = (steps, *keys)
            if (note := self._note_on(own)) is not None:
                shown = group[SHOWN_KEY]
                group[SHOWN_KEY] = (*(shown if isinstance(shown, tuple) else [shown]), (note,))

    @collective
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads the result of `state_dict`, or that of PyTorch's, Apex's or DeepSpeed's class."""
        self._check_averages_are_out("load_state_dict")
        with self.register_load_state_dict_pre_hook(lambda _, saved: self._translate(saved)):
            super().load_state_dict(state_dict)

    def _translate(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Checks a saved state and converts it to our format, before anything changes."""
        sizes = [len(group["params"]) for group in saved["param_groups"]]
        if sizes != [len(group["params"]) for group in self.param_groups]:
            return saved  # PyTorch raises its own error for this
        groups, state = [], dict(saved["state"])
        for index, (own, given) in enumerate(
            zip(self.param_groups, saved["param_groups"], strict=True)
        ):
            group, note = self._loaded_group(own, given), None
            if isinstance(group.get(SHOWN_KEY), tuple | list):
                group[SHOWN_KEY], *rest = group[SHOWN_KEY]
                note = rest.pop()[0] if rest and isinstance(rest[-1], tuple | list) else None
                group[_NOISE_KEY] = rest
            if SHOWN_KEY in given:
                self._take_note(group, own["params"], note)
            settings = self._checked_settings(index, group, _groups.rate_between_steps(group))
            if settings.average is not None:
                group["average"] = settings.average
            state |= self._translate_entries(group, own["params"], saved["state"], settings)
            groups.append(group)
        self._agree("load_state_dict")
        return saved | {"state": state, "param_groups": groups}

    def _loaded_group(self, own: ParamGroup, given: ParamGroup) -> ParamGroup:
        group = {key: value for key, value in own.items() if key not in ("step", SHOWN_KEY)}
        if SHOWN_KEY in given and self._counts_in_groups:  # it omits "maximize" when that is off
            group.pop("maximize", None)
        left_out = (*_state_dict.PROGRAMS_KEYS, *_groups.OPTIMIZERS_KEYS)
        return group | {key: value for key, value in given.items() if key not in left_out}

    def _translate_entries(
        self,
        group: ParamGroup,
        params: list[Tensor],
        saved: dict[Any, Entry],
        settings: _groups.Settings,
    ) -> dict[Any, _state_dict.Sealed]:
        pairs = zip(group["params"], params, strict=True)
        found = {key: (param, saved[key]) for key, param in pairs if saved.get(key)}
        # Apex counts for the group alone, and PyTorch's SGD and Muon do not count at all.
        group_count = group.get("step")
        sealed = {}
        for key, (param, entry) in found.items():
            rule = settings.rules[self._rule_of(param, settings)]
            moments = list(_groups.moment_keys(rule))
            keys = [*moments, MASTER_KEY, *[AVERAGE_KEY] * (settings.average is not None)]
            has_none = entry.keys() <= {"train_param"} or (
                isinstance(rule, Sgd) and "exp_avg" not in entry
            )
            required = [] if has_none else moments[:2]
            count = (
                int(entry.get("momentum_buffer") is not None)
                if group_count is None
                else group_count
            )
            entry = {"step": count} | entry
            sealed[key] = _state_dict.sealed_entry(f"parameter {key}", param, entry, keys, required)
            member = None if self._engine is None else self._engine.member_of.get(param)
            if sealed[key].entry.get(SHARD_KEY) not in (None, member and member.shard):
                raise ValueError(
                    f"the state of parameter {key} is a shard that this rank does not hold; call "
                    "consolidate_state_dict() before you take it"
                )
        entries = [each.entry for each in sealed.values()]
        if (count := _state_dict.count_set_by_group(group, entries)) is not None:
            group[_SET_COUNT_KEY] = count
            for entry in entries:
                entry["step"] = count_tensor(count)
        return sealed

    def _agree_to_save(self) -> None:
        try:
            self._agree(_interrupts.SAVING)
        except Error as error:
            if not _interrupts.was_interrupt(error, self._native_handle()):
                raise
            self._agree(_interrupts.SAVING)

    def _agree(self, call: str) -> None:
        if self._comm is None:
            return
        if self._engine is None:
            _native.agree_without_optimizer(self._comm, call, None)
        else:
            self._engine.library._handle.merge_bits(call, [])

    # Pickling

    def __getstate__(self) -> dict[str, Any]:
        self._take_all_edits("pickling")
        own = {name: getattr(self, name) for name in (*_SHARED_ATTRIBUTES, *self._attributes)}
        own |= {"_loss_scale": self._internals.loss_scale, "steps": self._steps()}
        own |= {_NOISE_KEY: list(self._noise_keys().items())}
        own |= {"fusestep_version": _PICKLE_VERSION, "fusestep_reads_decay_key": True}
        own |= {"fusestep_names": list(self._internals.names.items())}
        own |= {"fusestep_limits": list(self._internals.limits.items())}
        if self._comm is not None:
            own["state"] = defaultdict(dict, self._lent_entries())
        return super().__getstate__() | own

    def __setstate__(self, state: dict[str, Any]) -> None:
        """PyTorch calls this both for unpickling and at the end of `load_state_dict`."""
        state = dict(state)
        version = state.pop("fusestep_version", None)
        if version is None:
            self._take_loaded(state)
            return
        if version > _PICKLE_VERSION:
            raise Error(
                f"the pickle has version {version}, newer than this FuseStep's, which is "
                f"{_PICKLE_VERSION}"
            )
        if not state.pop("fusestep_reads_decay_key", False):
            # The first release kept this key from the state of PyTorch's Adam, and ignored it.
            for group in state["param_groups"]:
                if "foreach" in group:
                    group.pop("decoupled_weight_decay", None)
        if version == 1:  # these keys were ignored
            for group in state["param_groups"]:
                for key in *_groups.OPTIMIZERS_KEYS, "lower_bound", "upper_bound":
                    group.pop(key, None)
                self._take_note(group, group["params"], None)
        entries = state.pop("state")
        for param in entries if state["_comm"] is not None else ():
            entries[param] = _state_dict.unwrapped(param, entries[param])
        self._internals = Internals(
            entries,
            names=dict(state.pop("fusestep_names", ())),
            limits=dict(state.pop("fusestep_limits", ())),
            steps=state.pop("steps"),
            noise_keys=dict(state.pop(_NOISE_KEY, ())),
            loss_scale=state.pop("_loss_scale"),
        )
        super().__setstate__({"_overlap": False, "_seed": 0, "_check_ranks": True} | state)

    def _take_loaded(self, loaded: dict[str, Any]) -> None:
        """Installs a loaded state in place, so that this also works through a wrapper."""
        internals = self._internals
        entries = loaded.pop("state") if "state" in loaded else self.state
        state = defaultdict(dict, entries)
        borrowed: list[tuple[Tensor, str, Tensor]] = []
        for param, entry in entries.items():
            if isinstance(entry, _state_dict.Sealed):
                state[param] = entry.entry
                borrowed += (
                    (param, *pair) for pair in entry.entry.items() if torch.is_tensor(pair[1])
                )
        groups = loaded.pop("param_groups", self.param_groups)
        totals = [group.get(SHOWN_KEY) for group in groups[:1] if group.get(SHOWN_KEY) is not None]
        counts = []
        noise_keys: dict[torch.Tensor, int] = {}
        for group in groups:
            noise_keys |= dict(zip(group["params"], group.pop(_NOISE_KEY, ()), strict=False))
            counts.append(_state_dict.largest_count(state.get(p, {}) for p in group["params"]))
            _group_steps.show(group, counts[-1])
            if _SET_COUNT_KEY in group:
                group["step"] = group.pop(_SET_COUNT_KEY)
                totals.append(group["step"])
            if not self._counts_in_groups:
                del group["step"], group[SHOWN_KEY]
        steps = int(max(totals or counts, default=0))
        self._retire_engine()
        # In one update, which no interrupt can split.
        vars(internals).update(
            engine=None,
            known=None,
            loan=None,
            consolidated=None,
            state=state,
            steps=steps,
            noise_keys=noise_keys,
        )
        self.param_groups[:] = groups
        self.__dict__.update(loaded)
        self._copy_borrowed(borrowed)

    @torch.inference_mode(False)
    def _copy_borrowed(self, borrowed: list[tuple[Tensor, str, Tensor]]) -> None:
        """Comes last, so that the former state is freed first, and whole arrays are cut first."""
        state = self._internals.state
        for param, key, value in borrowed:
            is_cut = (
                self._comm is not None
                and self._comm.Get_size() > 1
                and key in _state_dict.ARRAY_KEYS
            )
            # The engine may change a tensor object, but not the memory of one that it converts.
            state[param][key] = (
                value.detach() if is_cut else _state_dict.own_copy(param, key, value)
            )
        if self._comm is None or self._comm.Get_size() == 1:
            return
        engine = self._current_engine()
        for param, key, value in borrowed:
            array = _tensors.local(state[param].get(key))
            if array is not None and array.data_ptr() == _tensors.local(value).data_ptr():
                array.data = array.clone()
        engine.bind(state)

    # HDF5

    @contextmanager
    def _engine_for_file(self, call: str) -> Iterator[Engine]:
        """Yields the engine with state for every trained tensor, which a file needs."""
        if call != "export_weights":
            self._check_averages_are_out(call)
        self._check_graphs()
        _stacks.reshard(self.param_groups)
        engine = self._current_engine()
        for member in engine.members:
            self._check_whole(member.name, member.param, call)
        state = self._internals.state
        engine.bind(state, lambda _: True)
        started, engine.live.started = engine.live.started, []
        try:
            with engine.writing():
                yield engine
        finally:
            engine.drop_unused_state(state, started)

    @collective
    def save(self, path: _checkpoint.Location, **keywords: Any) -> SaveResult:
        """Saves this optimizer to an HDF5 file. The keywords are those of `fusestep.torch.save`."""
        return _checkpoints.save(self, path, **keywords)

    @collective
    def load(self, path: _checkpoint.Location, **keywords: Any) -> LoadResult:
        """Loads a file that `save` wrote. The keywords are those of `fusestep.torch.load`."""
        return _checkpoints.load(self, path, **keywords)

    def _regroups_for(self, values: Mapping[str, _checkpoint.Value]) -> bool:
        """Before a load: whether it has changed how some parameter is held, to suit the file."""
        return False

    def _values_for_file(self, engine: Engine) -> dict[str, _checkpoint.Value]:
        values: dict[str, _checkpoint.Value] = {
            "param_groups": _files.groups_to_text(self.param_groups)
        }
        if None not in (notes := list(map(self._note_on, self.param_groups))):
            values["notes"] = json.dumps(notes)
        if self._internals.loss_scale is not None:
            values["loss_scale"] = float(self._internals.loss_scale)
        if engine.gradients.window_scale is not None:
            values["window_scale"] = engine.gradients.window_scale
        return values

    def _take_loaded_state(self, engine: Engine) -> None:
        increment_version(engine.gradients.params)
        engine.keep_averages()
        engine.accumulates |= engine.library.report().window_calls > 0
        engine.widen_counts(self._internals.state)

    def _take_loaded_values(
        self, engine: Engine, values: dict[str, _checkpoint.Value], groups: dict[str, str]
    ) -> None:
        """`groups` has each tensor's group in the file."""
        engine.end_graphs()
        window_scale = values.get("window_scale")
        engine.gradients.window_scale = None if window_scale is None else float(window_scale)
        _group_steps.show_all(self._counting_groups, engine)
        if "param_groups" in values:
            text = str(values["param_groups"])
            notes = json.loads(str(values.get("notes", "[]")))
            for ours, theirs in _files.restore_groups(
                self.param_groups, engine.groups, text, groups
            ).items():
                group = self.param_groups[ours]
                self._take_note(group, group["params"], notes[theirs] if notes else None)
        if "loss_scale" in values and self._internals.loss_scale is None:
            self.set_loss_scale(float(values["loss_scale"]))
        elif "loss_scale" in values and self._internals.loss_scale is not None:
            self._internals.loss_scale.detach().fill_(float(values["loss_scale"]))
