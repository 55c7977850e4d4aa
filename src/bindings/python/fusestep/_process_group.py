# SPDX-License-Identifier: Apache-2.0
"""A process group of `torch.distributed`, as the library uses it in place of MPI."""

import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from ._native import Error

Messages = Sequence[tuple[int, memoryview]]


class GroupRanks:
    """It sends through a gloo group of its own. The caller's may take only GPU memory, and a second
    thread could not use it beside the caller's collectives."""

    def __init__(self, group: Any) -> None:
        self._rank: int = group.rank()
        self._size: int = group.size()
        store = dist.distributed_c10d._get_process_group_store(group)
        self._store = dist.PrefixStore("fusestep", store)  # type: ignore[attr-defined]
        self._group = weakref.ref(group)
        self._gloo: Any = None
        self._tags = 0
        self._lock = threading.Lock()

    def Get_rank(self) -> int:
        return self._rank

    def Get_size(self) -> int:
        return self._size

    def open(self, tags: int) -> int:
        """Collective. Returns the first of so many new tags."""
        with self._lock:
            if self._gloo is None:
                gloo: Any = dist.ProcessGroupGloo
                self._gloo = gloo(self._store, self._rank, self._size, dist.default_pg_timeout)
            self._tags += tags
            return self._tags - tags

    def transmit(self, tag: int, sends: Messages, receives: Messages) -> None:
        works = [
            start([torch.frombuffer(memory, dtype=torch.uint8)], peer, tag)
            for start, messages in ((self._gloo.recv, receives), (self._gloo.send, sends))
            for peer, memory in messages
        ]
        for work in works:
            work.wait()

    def __deepcopy__(self, _: object) -> "GroupRanks":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if not dist.is_initialized() or self._group() is not dist.group.WORLD:
            raise Error("of the process groups, only torch.distributed.group.WORLD can be pickled")
        return _world, ()


_of_groups: weakref.WeakKeyDictionary[Any, GroupRanks] = weakref.WeakKeyDictionary()


def ranks_of(group: Any) -> GroupRanks:
    if group not in _of_groups:
        _of_groups[group] = GroupRanks(group)
    return _of_groups[group]


def _world() -> GroupRanks:
    if not dist.is_initialized():
        raise Error("the optimizer was sharded over a process group; call init_process_group first")
    return ranks_of(dist.group.WORLD)
