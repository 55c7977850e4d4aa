# SPDX-License-Identifier: Apache-2.0
"""`overlap`: reports each gradient as the backward pass forms it, and awaits the weights."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .. import _ranks
from . import _arrivals, _tensors
from ._member import Member


class _Reported(NamedTuple):
    gradient: Tensor
    """An alias, which keeps the memory that the library may be reading."""
    version: int
    checksum: Tensor
    """The version misses edits through `.data`, and those of GradScaler and torch.distributed."""


def _report(overlap: "weakref.ref[Overlap]", index: int, _param: Tensor) -> None:
    if (self := overlap()) is not None:
        self.report(index)


def _end(hooks: dict[int, RemovableHandle], params: Iterable[Tensor]) -> None:
    for hook in hooks.values():
        hook.remove()
    _arrivals.settle(params)


class Overlap:
    def __init__(
        self,
        members: Sequence[Member],
        lend: Callable[[int, Tensor | None], object],
        wait: Callable[[list[str] | None], object],
        starts_early: bool,
    ) -> None:
        """`lend` tells the library that a member's gradient is ready, if it `starts_early`."""
        self._starts_early = starts_early
        self._members, self._lend, self._wait = members, lend, wait
        self._shared = {k: member for k, member in enumerate(members) if member.is_cut}
        self.params = [member.param for member in self._shared.values()]
        self._reported: dict[int, _Reported] = {}
        self._hooks: dict[int, RemovableHandle] = {}
        self._hook_trained()
        _ranks.finalize(self, _end, self._hooks, self.params).atexit = False

    def _hook_trained(self) -> None:
        if not self._starts_early:
            return
        for index, member in self._shared.items():
            if index not in self._hooks and member.param.requires_grad and member.param.is_leaf:
                param: Any = member.param
                hook = partial(_report, weakref.ref(self), index)
                self._hooks[index] = param.register_post_accumulate_grad_hook(hook)

    def report(self, index: int) -> None:
        """Only the first gradient since a step is sent early. The step notices any later one."""
        gradient = self._members[index].param.grad
        if index in self._reported or gradient is None or not _tensors.is_plain_real(gradient):
            return
        if not self._reported:  # frozen parameters have no hook, and would hold up their buckets
            for frozen, member in self._shared.items():
                if not member.param.requires_grad:
                    self._lend(frozen, None)
        alias = gradient.detach()
        self._reported[index] = _Reported(alias, alias._version, _tensors.checksum(alias))
        self._lend(index, alias)

    def report_edits(self) -> None:
        """Reports again the gradients that were edited, so that the step reduces them again."""
        if not self._reported:
            return
        differs = [
            (_tensors.checksum(each.gradient) != each.checksum) for each in self._reported.values()
        ]
        edits = torch.stack(differs).any(1).tolist()
        for (index, reported), is_edited in zip(self._reported.items(), edits, strict=True):
            if is_edited or reported.gradient._version != reported.version:
                self._lend(index, reported.gradient)

    def finish_step(self, awaits_weights: bool) -> None:
        self._reported = {}
        self._hook_trained()
        if not awaits_weights:
            self._wait(None)
            return
        for member in self._shared.values():
            wait = partial(self._wait, [member.name])
            if _arrivals.can_await(member.param):
                _arrivals.expect(member.param, wait)
            else:
                wait()
