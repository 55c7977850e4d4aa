# SPDX-License-Identifier: Apache-2.0
"""Adapts a `comm` for the library, and tells all ranks of an error that Python finds on one."""

import atexit
import importlib
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

from . import _native
from ._settings import Communicator, MpiCommunicator


def _uncaught_error() -> BaseException | None:
    """The error that has ended the script. Tools such as pytest also record what they catch."""
    error: BaseException | None = getattr(sys, "last_value", None)
    if error is None or error.__traceback__ is None or hasattr(sys, "ps1"):
        return None
    frame = error.__traceback__.tb_frame
    is_outermost = frame.f_back is None and frame.f_globals.get("__name__") in ("__main__", "runpy")
    return error if is_outermost else None


@atexit.register
def _abort_after_uncaught_error() -> None:
    """mpi4py would go on to `MPI_Finalize`, which waits for ranks that are waiting for this one."""
    mpi: Any = sys.modules.get("mpi4py.MPI")
    if mpi is None or not mpi.Is_initialized() or mpi.Is_finalized():
        return
    if (error := _uncaught_error()) is not None and mpi.COMM_WORLD.Get_size() > 1:
        # It aborts once Python has ended, so a background save can finish first.
        importlib.import_module("mpi4py.run").set_abort_status(error)


def adapted(comm: Communicator) -> MpiCommunicator:
    """Wraps a process group for the library. Anything else is left for the library to check."""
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
    """Like `weakref.finalize`, for an `end` that waits for transfers. The garbage collector may run
    on the thread that makes those transfers, so `end` then gets a thread of its own."""
    return weakref.finalize(owner, _end_elsewhere, end, *arguments)


def announce(
    error: Exception, failures: int, handle: _native.Handle | None, comm: Communicator | None = None
) -> None:
    """Makes the other ranks raise this error too, unless the library already has.

    `failures` is the value of `failed_agreements` before the call. The other ranks are reached
    through the optimizer's `handle`, or through `comm` if there is no optimizer yet.
    """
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
    """Surrounds a collective call, so that an error on this rank is raised on the others too."""
    failures = _native.failed_agreements()
    try:
        yield
    except Exception as error:
        announce(error, failures, handle(), comm)
        raise


def check_launcher(comm: Communicator) -> None:
    """Refuses an MPI communicator under torchrun, where each process would be a job of its own."""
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
