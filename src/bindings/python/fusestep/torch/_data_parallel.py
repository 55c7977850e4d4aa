# SPDX-License-Identifier: Apache-2.0
"""Stops a script that would train otherwise with `comm` than under DistributedDataParallel.

DDP has reduced the gradients when the backward pass returns, and has given all ranks the same
buffers. With `comm` neither holds. The checks that cost time or a message are made only at some
steps, which are called audits here.
"""

import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle, unserializable_hook

from .. import Error, _native
from . import _tensors
from ._member import Member

_SLOTS = 64
_ESCAPE = "If the ranks are meant to differ, pass check_ranks=False"


def _digest(checksum: Tensor) -> int:
    return zlib.crc32(repr(checksum.tolist()).encode())


def _differing(handle: _native.Handle, digests: Mapping[str, int]) -> list[str]:
    """Compares named digests with those of the ranks that have any. Collective."""
    slots = {name: zlib.crc32(name.encode()) % _SLOTS for name in digests}
    sums = [0] * _SLOTS
    for name, digest in digests.items():
        sums[slots[name]] ^= digest
    ones = b"".join(each.to_bytes(4) for each in sums)
    zeros = bytes(~byte & 255 if digests else 0 for byte in ones)
    merged = handle.merge_bits("step", [*ones, *zeros])
    differs = [one & zero for one, zero in zip(merged, merged[len(ones) :], strict=False)]
    return [name for name, slot in slots.items() if any(differs[4 * slot : 4 * slot + 4])]


class _Formed(NamedTuple):
    """A gradient as the backward pass left it."""

    gradient: "weakref.ref[Tensor]"
    version: int
    checksum: Tensor | None

    def is_kept_in(self, gradient: Tensor, compares_values: bool) -> bool:
        """GradScaler's `unscale_` and edits through `.data` leave the version counter as it is."""
        is_same = gradient is self.gradient() and gradient._version == self.version
        if is_same and self.checksum is not None and compares_values:
            return torch.equal(self.checksum, _tensors.checksum(gradient))
        return is_same


def _call(method: "weakref.WeakMethod[Callable[..., None]]", *arguments: object) -> None:
    if not torch.compiler.is_compiling() and (bound := method()) is not None:
        bound(*arguments)


def _remove(hooks: Mapping[Any, RemovableHandle]) -> None:
    for hook in hooks.values():
        hook.remove()


def _buffers_of(model: nn.Module) -> dict[str, Tensor]:
    """Leaves out caches, and the statistics of norms, which do not affect training."""
    saved = model.state_dict(keep_vars=True).keys()
    return {
        name: buffer
        for prefix, module in model.named_modules()
        if not getattr(module, "track_running_stats", False)
        for name, buffer in module.named_buffers(prefix, recurse=False)
        if name in saved
    }


def _digests(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, int]:
    return {
        name: _digest(_tensors.checksum(tensor.detach()))
        for name, tensor in tensors
        if type(tensor.data) is Tensor and tensor.layout == torch.strided and not tensor.is_meta
    }


class RankChecks:
    def __init__(self) -> None:
        self._steps = 0
        self._members: dict[int, Member] = {}
        """By the id of the parameter, those whose gradients the optimizer reduces."""
        self._formed: dict[int, _Formed] = {}
        self._edited_early: set[int] = set()
        """Those that were changed between two backward passes."""
        self._edited: str | None = None
        self._are_reduced = False
        """Whether the latest audit found that something else, such as DDP, reduces them too."""
        self._unseen: set[int] = set()
        self._models: list[weakref.ref[nn.Module]] = []
        self._shared_models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._first_digests: dict[str, int] = {}
        self._hooks: dict[object, RemovableHandle] = {}
        weakref.finalize(self, _remove, self._hooks)

    @property
    def _is_audit(self) -> bool:
        number = self._steps + 1
        return number.bit_count() == 1 or number % 64 == 0

    def follow(self, members: Sequence[Member]) -> None:
        self._members = {
            id(each.param): each
            for each in members
            if each.is_cut and not _tensors.is_dtensor(each.param)
        }
        self._hook_trained()
        if self._steps == 0 and self._members and not self._models:
            self._unseen = set(self._members)
            if None not in self._hooks:
                hook = partial(_call, weakref.WeakMethod(self._see_module))
                self._hooks[None] = register_module_forward_pre_hook(hook)

    def _hook_trained(self) -> None:
        hook = partial(_call, weakref.WeakMethod(self._see_gradient))
        for key in self._members.keys() - self._hooks.keys():
            param: Any = self._members[key].param
            if param.requires_grad and param.is_leaf:
                self._hooks[key] = param.register_post_accumulate_grad_hook(hook)
                before = partial(_call, weakref.WeakMethod(self._see_addition), key)
                unserializable_hook(before)  # type: ignore[no-untyped-call]
                self._hooks[key, "before"] = param.register_hook(before)

    # Gradients

    def _see_addition(self, key: int, _addend: object) -> None:
        if (formed := self._formed.get(key)) is None or key not in self._members:
            return
        gradient = self._members[key].param.grad
        if gradient is not None and formed.is_kept_in(gradient, True):
            return
        if gradient is not None and gradient.any():
            self._edited_early.add(key)
        else:  # it was zeroed
            self._edited_early.discard(key)

    def _see_gradient(self, param: Tensor) -> None:
        if (gradient := param.grad) is not None and _tensors.is_plain(gradient):
            checksum = _tensors.checksum(gradient) if self._is_audit else None
            self._formed[id(param)] = _Formed(weakref.ref(gradient), gradient._version, checksum)

    def forget_gradients(self) -> None:
        self._formed, self._edited_early = {}, set()

    def _find_edit(self, were_unscaled: bool) -> str | None:
        formed, early = self._formed, self._edited_early
        self.forget_gradients()
        for key, former in formed.items():
            member = self._members.get(key)
            if member is None or (gradient := member.param.grad) is None:
                continue
            if key in early or not former.is_kept_in(gradient, not were_unscaled):
                return member.what
        return None

    def _audit_gradients(self, handle: _native.Handle, is_edited: bool, sums: bool) -> None:
        self._are_reduced = bool(handle.merge_bits("step", [is_edited])[0])
        if not self._are_reduced:
            return
        gradients = ((each.name, each.param.grad) for each in self._members.values())
        digests = _digests((name, each) for name, each in gradients if each is not None)
        differs = bool(_differing(handle, digests))
        self._are_reduced = not handle.merge_bits("step", [differs])[0]
        if self._are_reduced and sums:
            raise Error(
                "the gradients are equal on all ranks, as under DistributedDataParallel, and would "
                "be summed again; pass is_grad_scaled_by_nranks=False"
            )

    # Buffers

    def _see_module(self, module: nn.Module, _inputs: object) -> None:
        """The outermost module with any of the parameters is called first."""
        own = {id(param) for param in module.parameters()}
        if own.isdisjoint(self._unseen):
            return
        self._unseen -= own
        if not self._unseen:
            self._stop_looking()
        if not any(model in self._shared_models for model in module.modules()):
            self._models.append(weakref.ref(module))
            others = (
                pair for pair in module.named_parameters() if id(pair[1]) not in self._members
            )
            self._first_digests |= _digests([*module.named_buffers(), *others])

    def _stop_looking(self) -> None:
        if (hook := self._hooks.pop(None, None)) is not None:
            hook.remove()

    def trust(self, model: nn.Module) -> None:
        self._shared_models.add(model)
        self._models, self._first_digests = [], {}

    def _audit_buffers(self, handle: _native.Handle) -> str | None:
        """Returns the fault. It does not raise, since all ranks must make the same calls."""
        self._stop_looking()
        models = [model for each in self._models if (model := each()) is not None]
        at_first = _differing(handle, self._first_digests)
        now = _digests(pair for model in models for pair in _buffers_of(model).items())
        if not (names := _differing(handle, now) + at_first):
            return None
        return (
            f'the model\'s "{(at_first or names)[0]}" differs between the ranks, where '
            "DistributedDataParallel would use rank 0's; call optimizer.share_buffers(model) "
            f"{'before the first forward pass' if at_first else 'after each step'}. {_ESCAPE}"
        )

    # The step

    def check(
        self, handle: _native.Handle, is_collective: bool, were_unscaled: bool, sums: bool
    ) -> None:
        self._edited = self._find_edit(were_unscaled) or self._edited
        self._hook_trained()
        if not is_collective:
            return
        edited, self._edited = self._edited, None
        if self._is_audit:
            fault = self._audit_buffers(handle)
            self._audit_gradients(handle, edited is not None, sums)
            if fault is not None:
                raise Error(fault)
        if edited is not None and not self._are_reduced:
            raise Error(
                f"the gradient of {edited} was changed after the backward pass. With comm it is "
                "then still this rank's own, since step reduces it. Clip with max_grad_norm, and "
                f"rescale with step(gradient_multiplier=...). {_ESCAPE}"
            )

    def count_step(self) -> None:
        self._steps += 1
