# SPDX-License-Identifier: Apache-2.0
"""A process group of `torch.distributed`, as the library uses it in place of MPI."""

import threading
import time
import warnings
import weakref
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from . import _gloo, _native
from ._group_link import GroupLink
from ._native import Error

Messages = Sequence[tuple[int, memoryview]]


def _timeout_of(group: Any) -> timedelta:
    backends = (group._get_backend(device) for device in group._device_types)
    timeouts = [each.options._timeout for each in backends if hasattr(each, "options")]
    return max(timeouts, default=dist.default_pg_timeout)


def _interrupt(gloo: Any, awaited: dict[int, int]) -> None:
    """Wakes threads that wait in gloo at exit, since waking later would abort the interpreter. Gloo
    cannot cancel a receive, but it fails all of them once one has timed out."""
    for peer in list(awaited.values())[:1]:
        with suppress(RuntimeError):
            gloo.recv([torch.empty(1)], peer, 2**31 - 1).wait(timedelta(milliseconds=1))
        time.sleep(0.5)  # for the thread to leave Python


class GroupRanks:
    """Sends the library's messages in host memory through a gloo group of its own. The caller's
    group may accept only GPU memory, and a second thread could not use it during the caller's
    collectives. What lies on a GPU goes through the caller's group."""

    def __init__(self, group: Any) -> None:
        self._rank: int = group.rank()
        self._size: int = group.size()
        store = dist.distributed_c10d._get_process_group_store(group)
        self._store = dist.PrefixStore("fusestep", store)  # type: ignore[attr-defined]
        self._group = weakref.ref(group)
        self._timeout = _timeout_of(group)
        self._gloo: Any = None
        self._awaited: dict[int, int] = {}
        """By tag, a peer for which some thread is waiting."""
        self._tags = 0
        self._lock = threading.Lock()

    def Get_rank(self) -> int:
        return self._rank

    def Get_size(self) -> int:
        return self._size

    def open(self, tags: int) -> int:
        """Reserves `tags` new message tags, and returns the first. Collective."""
        with self._lock:
            if self._gloo is None:
                self._gloo = _gloo.connect(self._store, self._rank, self._size, self._timeout)
                # This runs after the optimizers' finalizers, which let their transfers end.
                weakref.finalize(self, _interrupt, self._gloo, self._awaited)
            self._tags += tags
            return self._tags - tags

    def link_for(self, gpu: int | None) -> GroupLink | None:
        """The group's own collectives, for an optimizer on this GPU. The host uses the tree."""
        if gpu is None:
            return None
        if _native.gpu == "sycl":
            warnings.warn(
                "under a process group, arrays on a SYCL device travel through the host; "
                "with an MPI that takes device memory, an mpi4py communicator avoids that",
                stacklevel=1,
            )
            return None
        return GroupLink(self.group, torch.device("cuda", gpu))

    def group(self) -> Any:
        if (group := self._group()) is None:
            raise Error("the process group has been destroyed, expected it to outlive its use")
        return group

    def transmit(self, tag: int, sends: Messages, receives: Messages) -> None:
        works = []
        peer = self._awaited[tag] = [*receives, *sends][0][0]
        try:
            for start, messages in (self._gloo.recv, receives), (self._gloo.send, sends):
                for peer, memory in messages:
                    tensor = torch.frombuffer(memory, dtype=torch.uint8)
                    works.append((peer, start([tensor], peer, tag)))
            while works:
                peer, work = works.pop(0)
                work.wait()
        except RuntimeError as error:
            raise Error(
                f"rank {peer} has left, or did not answer within the group's timeout of "
                f"{self._timeout.total_seconds():g} s: {error}"
            ) from error
        finally:
            del self._awaited[tag]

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
