# SPDX-License-Identifier: Apache-2.0
"""Carries the library's buckets through a process group's own collectives."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from ._native import Error

Kind = Literal["reduce_scatter", "all_gather", "reduce", "broadcast"]
Messages = Sequence[tuple[int, Tensor]]


def _own_slot(group: Any, data: Tensor) -> Tensor:
    return data.view(group.size(), -1).select(0, group.rank())


class GroupLink:
    """The library calls it on the caller's thread, inside calls that all ranks make together. So
    its collectives have the same place among the caller's own on every rank.

    Each call is enqueued on the given stream, and its tensors hold bytes.
    """

    def __init__(self, group: Callable[[], Any], device: torch.device) -> None:
        """`group` returns the process group. Holding it would keep `destroy_process_group` from
        ending it."""
        self._group, self._device = group, device

    def _on(self, stream: int) -> AbstractContextManager[object]:
        if self._device.type == "cpu":
            return nullcontext()
        cuda: Any = torch.cuda
        # ExternalStream takes a null pointer to mean that it should make a stream.
        given = cuda.ExternalStream(stream, self._device) if stream else None
        context: AbstractContextManager[object] = cuda.stream(
            given or cuda.default_stream(self._device)
        )
        return context

    def enqueue(self, stream: int, kind: Kind, data: Tensor, is_double: bool, root: int) -> None:
        group = self._group()
        if kind in ("reduce_scatter", "reduce"):
            data = data.view(torch.float64 if is_double else torch.float32)
        with self._on(stream):
            if kind == "reduce":
                dist.reduce(data, dist.get_global_rank(group, root), group=group)
            elif kind == "broadcast":
                dist.broadcast(data, dist.get_global_rank(group, root), group=group)
            elif kind == "reduce_scatter":
                dist.reduce_scatter_tensor(_own_slot(group, data), data, group=group)
            else:
                dist.all_gather_into_tensor(data, _own_slot(group, data), group=group)

    def transmit(self, stream: int, sends: Messages, receives: Messages) -> None:
        """Only blocks that some of the ranks share travel like this."""
        group = self._group()
        if self._device.type != "cpu" and "nccl" not in dist.get_backend(group):
            raise Error(
                "only some ranks share a block on a GPU, which needs a group with the backend nccl"
            )
        # Outside a batch, PyTorch would make a communicator for each pair of ranks.
        batch = [
            dist.P2POp(start, data, dist.get_global_rank(group, peer), group)
            for start, messages in ((dist.irecv, receives), (dist.isend, sends))
            for peer, data in messages
        ]
        with self._on(stream):
            for work in dist.batch_isend_irecv(batch):
                work.wait()
