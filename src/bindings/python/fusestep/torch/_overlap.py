# SPDX-License-Identifier: Apache-2.0
"""`overlap=True`: reports each gradient as the backward pass forms it, and awaits the weights."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from . import _arrivals
from ._member import Member


def _report(overlap: "weakref.ref[Overlap]", index: int, _param: Tensor) -> None:
    if (self := overlap()) is not None:
        self.report(index)


def _end(hooks: Sequence[RemovableHandle], params: Sequence[Tensor]) -> None:
    for hook in hooks:
        hook.remove()
    _arrivals.wait_for(params)


class Overlap:
    def __init__(
        self,
        members: Sequence[Member],
        lend: Callable[[int, Tensor | None], object],
        wait: Callable[[list[str] | None], object],
    ) -> None:
        """`lend` tells the library that a member's gradient is ready."""
        self._members, self._lend, self._wait = members, lend, wait
        self._shared = [member for member in members if member.is_cut]
        self._params = [member.param for member in self._shared]
        self._reported: list[tuple[int, Tensor, int]] = []
        """Each gradient, which the library may be reading, with the version that it had."""
        self._frozen = [k for k, member in enumerate(members) if not member.param.requires_grad]
        hooks = [
            member.param.register_post_accumulate_grad_hook(  # type: ignore[no-untyped-call]
                partial(_report, weakref.ref(self), k)
            )
            for k, member in enumerate(members)
            if member.is_cut and member.param.requires_grad and member.param.is_leaf
        ]
        weakref.finalize(self, _end, hooks, self._params).atexit = False

    def report(self, index: int) -> None:
        if not self._reported:  # no hook tells of these, and their buckets would never start
            for frozen in self._frozen:
                self._lend(frozen, None)
        gradient = self._members[index].param.grad
        if gradient is not None:
            self._reported.append((index, gradient, gradient._version))
            self._lend(index, gradient)

    def report_edits(self, all_were_edited: bool) -> None:
        """Before a step. A second report makes the library reduce again."""
        for index, gradient, version in self._reported:
            if all_were_edited or gradient._version != version:
                self._lend(index, gradient)

    def release_gradients(self) -> None:
        self._reported = []

    def expect_weights(self) -> None:
        """After a step."""
        for member in self._shared:
            wait = partial(self._wait, [member.name])
            if _arrivals.can_await(member.param):
                _arrivals.expect(member.param, wait)
            else:
                wait()

    def wait_for_weights(self) -> None:
        _arrivals.wait_for(self._params)
