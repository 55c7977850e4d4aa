# SPDX-License-Identifier: Apache-2.0
"""The ranks behind a `comm`, and errors that Python finds on one before the library could agree."""

import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

from . import _native
from ._settings import Communicator, MpiCommunicator


def adapted(comm: Communicator) -> MpiCommunicator:
    """Gives a process group the form that the library takes. It refuses anything else itself."""
    distributed: Any = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and isinstance(comm, distributed.ProcessGroup):
        from ._process_group import ranks_of  # it imports torch

        return ranks_of(comm)
    return cast(MpiCommunicator, comm)


def _end_elsewhere(end: Callable[..., object], *arguments: object) -> None:
    if isinstance(threading.current_thread(), threading._DummyThread):  # not one of Python's
        threading.Thread(target=end, args=arguments).start()
    else:
        end(*arguments)


def finalize(owner: object, end: Callable[..., object], *arguments: object) -> Any:
    """As `weakref.finalize`, for an `end` that waits for transfers. The garbage collector may run
    on the very thread that makes them."""
    return weakref.finalize(owner, _end_elsewhere, end, *arguments)


def announce(
    error: Exception, failures: int, handle: _native.Handle | None, comm: Communicator | None = None
) -> None:
    """Makes the other ranks raise too, unless they already have: `failures` is the library's
    `failed_agreements` before the call. They wait on the optimizer, or without one on `comm`."""
    if _native.failed_agreements() != failures:
        return
    text = f"{type(error).__name__}: {error}".encode(errors="backslashreplace").decode()
    with suppress(Exception):  # the communicator may be the very thing that was refused
        if handle is not None:
            handle.announce_error(text)
        elif comm is not None:
            _native.agree_without_optimizer(adapted(comm), "", text)


@contextmanager
def raising_on_all(
    comm: Communicator | None, handle: Callable[[], _native.Handle | None] = lambda: None
) -> Iterator[None]:
    """Surrounds a collective call."""
    failures = _native.failed_agreements()
    try:
        yield
    except Exception as error:
        announce(error, failures, handle(), comm)
        raise


def check_launcher(comm: Communicator) -> None:
    """Under torchrun, MPI takes each process for a whole job, and the ranks would never meet."""
    mpi: Any = sys.modules.get("mpi4py.MPI")
    if mpi is None or not isinstance(comm, mpi.Comm) or mpi.Is_finalized():
        return
    if not mpi.Is_initialized() or comm == mpi.COMM_SELF or mpi.COMM_WORLD.Get_size() > 1:
        return
    distributed: Any = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        processes = distributed.get_world_size()
    else:
        processes = int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1
    if processes > 1:
        raise _native.Error(
            f"the job has {processes} processes, but MPI did not start them, so each one's comm "
            "has one rank; pass the process group as comm, such as torch.distributed.group.WORLD, "
            "or MPI.COMM_SELF if the gradients are already reduced"
        )
