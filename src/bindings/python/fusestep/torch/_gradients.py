# SPDX-License-Identifier: Apache-2.0
"""Lends the library the parameters' gradients for one step."""

from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from .. import Error, Optimizer
from . import _tensors
from ._member import Member

_gradient_of = attrgetter("grad")


class Gradients:
    def __init__(self, members: Sequence[Member], window_scale: float | None = None) -> None:
        self.params = [member.param for member in members]
        self.window_scale = window_scale
        """The loss scale in the sums of the latest accumulation window."""
        self._members = members
        self._are_real = not any(member.weight.is_complex() for member in members)
        self._forms = _tensors.Forms([])
        """Those of the latest gradients that the library took as they were."""
        self._lent: list[Tensor | None] = []

    def forget(self, library: Optimizer) -> None:
        """A freed gradient's memory may have become a weight, which the library would refuse."""
        library._handle.borrow_gradients([None] * len(self.params), to_dlpack)

    def lend(self, library: Optimizer) -> list[Tensor]:
        """Returns the parameters that have one. Copies live until `release`."""
        gradients = list(map(_gradient_of, self.params))
        present = [gradient for gradient in gradients if gradient is not None]
        if not (self._are_real and self._lend_as_they_are(library, gradients, present)):
            # The slow way mends what can be mended, and has the words for the rest.
            with torch.no_grad():
                gradients = [
                    _tensors.conformed_gradient(
                        each.name, each.param, each.weight, each.gradient_type
                    )
                    for each in self._members
                ]
            library._handle.borrow_gradients(gradients, to_dlpack)
        self._lent = gradients
        if len(present) == len(gradients):
            return self.params
        return [param for param in self.params if param.grad is not None]

    def _lend_as_they_are(
        self, library: Optimizer, gradients: list[Tensor | None], present: list[Tensor]
    ) -> bool:
        are_known = self._forms.match(present)
        if not are_known and (
            not _tensors.PLAIN_TYPES.issuperset(map(type, present))
            or any(map(Tensor.is_neg, present))
        ):
            return False
        try:
            library._handle.borrow_gradients(gradients, to_dlpack)
        except (BufferError, RuntimeError, TypeError):
            return False
        if not are_known:
            self._forms = _tensors.Forms(present)
        return True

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
        library._handle.borrow_gradients(self._lent, to_dlpack)
        return kept

    def release(self) -> None:
        """PyTorch frees gradients between steps, and counts on getting the memory back."""
        self._lent = []
