# SPDX-License-Identifier: Apache-2.0
"""A `fusestep.Optimizer` that follows PyTorch's parameters, gradients and state as they change.

Ctrl-C may arrive between any two lines. So each change first marks the data that it affects as
stale, and clears the mark when it is done.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from .. import Binding, Group, Optimizer
from . import _arrivals, _tensors
from ._block_arrays import BLOCK_KEYS
from ._captured_groups import CapturedGroup
from ._formats import ORDER_KEY, SHARD_KEY
from ._gradients import Gradients
from ._groups import Settings
from ._live_state import LiveState
from ._member import AVERAGE_KEY, NUMBER_KEYS, Entries, Entry, Member, checked_count, count_tensor
from ._overlap import Overlap


@dataclass(eq=False)
class EngineGroup:
    """A parameter group as the library has it."""

    params: list[Tensor]
    """Holding them keeps their ids from being reused."""
    members: list[Member]
    frozen: list[Tensor]
    settings: Settings
    count: Tensor | None
    """The group's `step`, if that is kept in a tensor."""
    bound_rate: Tensor | None = None


def _never(_: Member) -> bool:
    return False


def _gets_update(member: Member) -> bool:
    """Whether the step may update it. It may be updated from another rank's gradient."""
    return member.is_cut or member.block is not None or member.param.grad is not None


def _allocate(device: torch.device, size: int) -> tuple[Tensor, int]:
    memory = torch.empty(size, dtype=torch.uint8, device=device)
    return memory, memory.data_ptr()


class Engine:
    def __init__(self, device: torch.device, options: dict[str, Any], awaits_weights: bool) -> None:
        gpu = device.index if device.type == "cuda" else None
        self.device = device
        self._stream = _tensors.stream_of(device)
        self._library = Optimizer([], _gpu=gpu, stream=self._stream, **options)
        self._library._is_sharded = False  # its caller announces errors, and knows when to
        self._library._handle.allocate_with(partial(_allocate, device))
        self._awaits_weights = awaits_weights
        self.is_sharded = options["sharding"] is not None
        self.sums_over_ranks: bool = self.is_sharded and options["sharding"].reduction == "sum"
        self.overlaps: bool = self.is_sharded and options["sharding"].overlap
        self.overlap: Overlap | None = None
        self.clip_norm: float | None = options["clip_norm"]
        self.was_captured = False
        """Whether a graph has captured a step. Replays change state and settings unnoticed."""
        self.read_by_graphs: list[object] = []
        """Kept alive, as a replay reads them even after the caller has replaced them."""
        self.captured_groups: list[CapturedGroup] = []
        """The groups of the graphs that can still be replayed."""
        self.accumulates = "accumulation" in options and options["accumulation"].calls > 1
        self.averages_are_in = False
        self.groups: list[EngineGroup] = []
        self.ids: list[list[int]] = []
        self.frozen: list[Tensor] = []
        self.members: list[Member] = []
        self.member_of: dict[Tensor, Member] = {}
        self.gradients = Gradients([])
        self.live = LiveState([], {}, _never)
        self._is_bound = False
        self._is_indexed = True
        self._addresses: dict[Member, int] = {}
        self._early_averages: list[tuple[Member, str, Tensor, int]] = []
        """Averages that were made before their first step, each with its version counter."""

    @property
    def library(self) -> Optimizer:
        """The optimizer, switched to PyTorch's current stream so that calls follow earlier work."""
        if self._stream is not None and (stream := _tensors.stream_of(self.device)) is not None:
            self._library._handle.use_stream(stream)
        return self._library

    def window_calls(self) -> int:
        return self.library.report().window_calls if self.accumulates else 0

    def noise_keys(self) -> dict[Tensor, int]:
        """What keys the stochastic rounding of each parameter that has had an update."""
        if all(member.master != "stochastic_rounding" for member in self.members):
            return {}
        keys = zip(self.members, self.library._handle.noise_keys(), strict=False)
        return {member.param: key for member, key in keys if key}

    # Groups

    def add_groups(self, groups: Sequence[EngineGroup], described: Sequence[Group]) -> None:
        self.gradients.forget(self.library)
        self._is_indexed = self._is_bound = False
        self.groups += groups
        try:
            self.library._handle.add_groups(described)
            for group in self.captured_groups:
                group.capture = None
            self.captured_groups = []
        finally:
            self.index_groups()

    def end_graphs(self) -> None:
        """Makes later replays of its graphs change nothing, and the library report them. Adding
        groups has that effect, even if there are none."""
        if self.captured_groups:
            self.add_groups([], [])

    def index_groups(self) -> None:
        """Rebuilds the lists of members, and drops any groups that the library did not accept."""
        if self._is_indexed:
            return
        handle = self.library._handle
        total = handle.group_total()
        ends = accumulate(len(group.settings.rules) for group in self.groups)
        self.groups = [group for group, end in zip(self.groups, ends, strict=True) if end <= total]
        self.ids = [list(map(id, group.params)) for group in self.groups]
        self.frozen = [param for group in self.groups for param in group.frozen]
        self.members = [member for group in self.groups for member in group.members]
        known = len(self._addresses)
        for member, shard in zip(self.members[known:], handle.shards_from(known), strict=True):
            member.take_shard(*shard)
            if BLOCK_KEYS[0] in member.keys:
                member.take_block_arrays(handle.block_arrays(member.name))
            if member.is_cut and member.is_staged:  # it was broadcast
                member.source.copy_(member.weight)
            self._addresses[member] = member.weight.data_ptr()
        self.member_of = {member.param: member for member in self.members}
        self.gradients = Gradients(self.members, self.gradients.window_scale)
        if self.overlaps:
            engine = weakref.proxy(self)
            self.overlap = Overlap(
                self.members,
                lambda index, gradient: engine.gradients.lend_early(
                    engine.library, index, gradient
                ),
                self._library._handle.wait_for_weights,
                self._library._handle.starts_early(),
            )
        self._is_indexed = True

    def send_settings(self, index: int, new: Settings) -> None:
        """A graph repeats the settings that it captured, so after one all are sent anew."""
        group, library = self.groups[index], self.library
        old = group.settings
        group.settings = old.outdated()
        sends_all = self.was_captured or old.maximize is None
        for name, rule, former in zip(new.names(index), new.rules, old.rules, strict=True):
            if sends_all or rule != former:
                library.set_rule(name, rule)
            if sends_all or new.maximize != old.maximize:
                library._handle.set_maximize(name, new.maximize)
            if new.average is not None and (sends_all or new.average != old.average):
                library._handle.set_average(name, new.average)
        group.settings = new

    def send_rate(self, index: int, lr: float) -> None:
        group = self.groups[index]
        if group.settings.maximize is not None:
            group.settings = group.settings.outdated()
        for name in group.settings.names(index):
            self.library._handle.set_learning_rate(name, lr)

    def bind_rate(self, index: int, rate: Tensor | None) -> None:
        """Makes the kernels read the group's learning rate from this tensor. None ends that."""
        group = self.groups[index]
        addresses = {None if each is None else each.data_ptr() for each in (rate, group.bound_rate)}
        if len(addresses) > 1:
            rate = None if rate is None else rate.detach()
            for name in group.settings.names(index):
                self.library._handle.bind_learning_rate(name, rate)
            group.bound_rate = rate

    # Weights and state

    def wait_for_weights(self) -> None:
        """Ignores a failed transfer: the library refuses later steps by itself, and can save."""
        if self.overlap is not None:
            _arrivals.stop_waiting_for(self.overlap.params)

    def is_current(self, state: Entries) -> bool:
        return self._is_bound and self.live.is_current(state)

    def is_ready(self, state: Entries) -> bool:
        """Whether a step can use the weights and the state as they are bound."""
        return (
            self._is_bound
            and self.live.is_current(state)
            and self._library._handle.counts_can_rise()
        )

    def follow_weights(self, state: Entries) -> bool:
        """Rebinds weights that have moved. Returns False if a shape, layout or type has changed."""
        if self.is_ready(state):
            return True
        self._is_bound = False
        sources = {member: member.moved_source() for member in self.members}
        moved = {
            member: source
            for member, source in sources.items()
            if not member.is_staged and source.data_ptr() != self._addresses[member]
        }
        if moved:
            self.gradients.forget(self.library)
            bindings = (
                Binding(member.name, weight=_tensors.as_real(source), gradient=None)
                for member, source in moved.items()
            )
            self.library._handle.rebind(bindings, True)
        for member, source in sources.items():
            member.source = source
            if not member.is_staged:
                member.weight = source
                self._addresses[member] = source.data_ptr()
        return all(member.keeps_form() for member in self.members)

    def take_state(self, state: Entries, for_step: bool) -> None:
        """Makes the library's state match `optimizer.state`. Call `follow_weights` first."""
        needs_state = _gets_update if for_step else _never
        if not self._is_bound or any(map(needs_state, self.live.without_state)):
            self.bind(state, needs_state)

    def bind(self, state: Entries, needs_state: Callable[[Member], bool] = _never) -> None:
        """Lets the kernels use the entries' tensors, after making those that are needed."""
        if self.averages_are_in:  # the bound ones hold the only copy of the weights
            return
        self._is_bound = False
        # An open window may hold a gradient for any tensor that had state.
        waiting = set(self.live.without_state) if self.window_calls() else set(self.members)
        live = LiveState(
            self.members, state, lambda member: needs_state(member) or member not in waiting
        )
        counts = []
        for index, group in enumerate(self.groups):
            if group.count is not None and group.count.is_cpu:
                checked_count(f"group {index}", group.count)
            counts.append(
                (len(group.members), 0 if group.count is None else group.count.data_ptr())
            )
        self.library._handle.bind_state(live.addresses, counts)
        for member in live.started if needs_state is not _gets_update else ():
            for key in member.keys.keys() & {AVERAGE_KEY, "z"}:
                average = _tensors.local(state[member.param][key])
                self._early_averages.append((member, key, average, average._version))
        self.live = live
        self._is_bound = True

    def whole_values(self, member: Member, key: str) -> Tensor:
        """Gathers an array of a member that has state, in full precision. Collective."""
        if member.is_staged:
            member.weight.copy_(member.source)
        values = member.new_values(key)
        self.library.read_state(member.name, member.keys[key], _tensors.as_real(values))
        return values

    @torch.inference_mode(False)
    def gathered(self, member: Member, entry: Entry, keeps: bool) -> Entry:
        """Returns a cut member's entry with whole arrays, in host memory. Collective."""
        whole = {key: value for key, value in entry.items() if key != SHARD_KEY}
        for key in (key for key in member.keys if key not in NUMBER_KEYS):
            values = self.whole_values(member, key)
            if keeps:
                whole[key] = member.stored(key, values, None, "cpu")
        return whole

    def drop_unused_state(self, state: Entries, members: Sequence[Member]) -> None:
        """Removes these members' new entries, if they still hold their initial values."""
        if not members or self.window_calls():
            return
        self._is_bound = False
        for member in members:
            entry = state[member.param]
            arrays = ((_tensors.local(entry[key]), member.first_value(key)) for key in member.keys)
            if entry["step"] != 0:
                continue
            # The ranks that share it must all keep it or all drop it.
            if (
                member.block is None
                and not member.is_cut
                and not all(torch.equal(*pair) for pair in arrays)
            ):
                continue
            for key in "step", ORDER_KEY, SHARD_KEY, *member.keys:
                entry.pop(key, None)
            if not entry:
                del state[member.param]
        self.bind(state)

    def start_averages(self) -> None:
        """Restarts averages made before a first step, as the model may have been loaded since."""
        for member, key, average, version in self._early_averages:
            if average._version == version and not self.averages_are_in:
                average.data.copy_(member.first_value(key))

    def keep_averages(self) -> None:
        """Stops `start_averages` from restarting the averages, after a step or a load."""
        self._early_averages = []

    @contextmanager
    def writing(self) -> Iterator[Optimizer]:
        """Surrounds a call that may change any weight or state."""
        self._stage_in()
        self.start_averages()
        self.library._handle.take_counts()
        yield self.library
        self.library._handle.show_counts()
        self._stage_out()

    def _stage_in(self) -> None:
        for view, dense in self.live.staged:
            dense.copy_(view)

    def _stage_out(self) -> None:
        for view, dense in self.live.staged:
            view.data.copy_(dense)

    def set_counts(self, state: Entries, counts: dict[Member, int]) -> None:
        self.bind(state, counts.__contains__)
        with self.writing() as library:
            for member, count in counts.items():
                library.set_step_count(member.name, count)
            self.widen_counts(state)

    def widen_counts(self, state: Entries) -> None:
        """Moves counts that are too large for float32 to float64. Call it inside `writing`."""
        for member, count in zip(self.members, self.library._handle.step_counts(), strict=True):
            if count >= 2**24:
                self._is_bound = False
                member.replace(state[member.param], "step", count_tensor(count, self.device))
        if not self._is_bound:
            self.bind(state)

    def step(
        self,
        state: Entries,
        loss_scale: Tensor | None,
        overflow: Tensor | None,
        multiplier: float,
        takes_norms: bool,
    ) -> None:
        library = self._library if self._stream is None else self.library
        if started := self.live.started:
            self.live.started = []
        if self.overlap is not None:
            self.overlap.report_edits()
        updated = self.gradients.lend(library, self.was_captured)
        if self.accumulates:
            loss_scale = self.gradients.to_window_scale(library, loss_scale)
        if self.live.staged:
            self._stage_in()
        if self._early_averages:
            self.start_averages()
            self.keep_averages()
        stream = None if self._stream is None else _tensors.stream_of(self.device)
        if is_capturing := self.was_captured and _tensors.is_capturing(self.device):
            weights = [member.source for member in self.members]
            self.read_by_graphs += (
                self.live,
                weights,
                self.gradients.aliases(),
                loss_scale,
                overflow,
            )
        try:
            library._handle.step(
                multiplier, False, loss_scale, overflow, takes_norms, False, stream, None
            )
        finally:
            self.gradients.release()
        if self.live.staged:
            if self.overlap is not None:
                library.wait_for_weights()
            self._stage_out()
        # A parameter without a gradient here may get one from another rank or an earlier call.
        increment_version(self.gradients.params if self.is_sharded or self.accumulates else updated)
        if is_capturing:
            return
        if started and not self.accumulates and not library.report().applied:
            self.drop_unused_state(state, started)
        if self.overlap is not None:
            self.overlap.finish_step(self._awaits_weights)
