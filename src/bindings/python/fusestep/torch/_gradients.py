# SPDX-License-Identifier: Apache-2.0
"""Lends the library the parameters' gradients for one step."""

from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from .. import Error, Optimizer
from .._native import placement_of
from . import _tensors
from ._member import Member

_gradient_of = attrgetter("grad")


class Gradients:
    def __init__(self, members: Sequence[Member], window_scale: float | None = None) -> None:
        self.params = [member.param for member in members]
        self.window_scale = window_scale
        """The loss scale in the sums of the latest accumulation window."""
        self._members = members
        has_complex = any(member.weight.is_complex() for member in members)
        self._is_lazy = _tensors.is_lazy if has_complex else Tensor.is_neg
        self._forms = _tensors.Forms([])
        """The forms of the latest gradients that the library accepted without a copy."""
        self._placement: bytes | list[int] | None = None
        """Where the library's gradients are in memory, if every parameter has one. With an older
        PyTorch, it is a list of their addresses."""
        self._lent: list[Tensor | None] = []

    def forget(self, library: Optimizer) -> None:
        """Unbinds the gradients before new weights come, which may reuse a freed one's memory."""
        self._borrow(library, [None] * len(self.params))

    def lend(self, library: Optimizer, always: bool) -> list[Tensor]:
        """Gives the library the gradients, and returns the parameters that have one. Any copies
        live until `release`.

        `always` sends even gradients that have not moved, since a replayed graph binds its own.
        """
        if always:
            self._placement = None
        gradients = list(map(_gradient_of, self.params))
        # Allocators mostly return the same memory at every step.
        placement = placement_of(Tensor, gradients)
        if placement and placement == self._placement and not any(map(self._is_lazy, gradients)):
            self._lent = gradients
            return self.params
        present = [gradient for gradient in gradients if gradient is not None]
        try:
            are_lent = self._lend_as_they_are(library, gradients, present)
        except (BufferError, RuntimeError, TypeError):
            are_lent = False
        if not are_lent:
            # The slow path converts the gradients that it can, and raises for the others.
            with torch.no_grad():
                gradients = [
                    _tensors.conformed_gradient(
                        each.name, each.param, each.weight, each.gradient_type
                    )
                    for each in self._members
                ]
            self._borrow(library, gradients)
        self._lent = gradients
        if len(present) == len(gradients):
            return self.params
        return [param for param in self.params if param.grad is not None]

    def lend_early(self, library: Optimizer, index: int, gradient: Tensor | None) -> None:
        """Reports a gradient for overlap. If the library refuses it, the step deals with it."""
        self._placement = None
        with suppress(BufferError, RuntimeError, TypeError):
            library._handle.report_gradient(index, gradient, to_dlpack)

    def _lend_as_they_are(
        self, library: Optimizer, gradients: list[Tensor | None], present: list[Tensor]
    ) -> bool:
        are_known = self._forms.match(present)
        if are_known and len(present) == len(gradients):
            placement = placement_of(Tensor, gradients) or list(map(Tensor.data_ptr, present))
            if placement != self._placement:
                self._borrow(library, gradients)
            self._placement = placement
            return True
        if not are_known and not (
            _tensors.PLAIN_TYPES.issuperset(map(type, present))
            and not any(map(self._is_lazy, present))
        ):
            return False
        self._borrow(library, gradients)
        if not are_known:
            self._forms = _tensors.Forms(present)
        return True

    def _borrow(self, library: Optimizer, gradients: list[Tensor | None]) -> None:
        self._placement = None
        library._handle.borrow_gradients(gradients, to_dlpack)

    def to_window_scale(self, library: Optimizer, loss_scale: Tensor | None) -> Tensor | None:
        """Lends copies at the scale of the open window's first call, if this call's differs, and
        returns the scale. A GradScaler moves within a window when another optimizer overflows."""
        scale = None if loss_scale is None else float(loss_scale)
        if scale == self.window_scale or not library.report().window_calls:
            self.window_scale = scale
            return loss_scale
        if loss_scale is None or self.window_scale is None:
            raise Error(
                "some gradients of this accumulation window are scaled and some are not; call "
                "unscale_ before all of its steps or before none"
            )
        kept = torch.full_like(loss_scale, self.window_scale)
        factor = float(kept / loss_scale)
        self._lent = [None if each is None else each.detach() * factor for each in self._lent]
        self._borrow(library, self._lent)
        return kept

    def aliases(self) -> list[Tensor]:
        """Keeps the memory of the lent gradients alive, whatever becomes of their tensors."""
        return [gradient.detach() for gradient in self._lent if gradient is not None]

    def release(self) -> None:
        """PyTorch frees gradients between steps, and counts on getting the memory back."""
        self._lent = []
