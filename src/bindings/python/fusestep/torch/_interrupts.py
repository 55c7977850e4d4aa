# SPDX-License-Identifier: Apache-2.0
"""Ctrl-C on several ranks. An interrupt in the middle of a collective call would leave the others
waiting, so it is put off until the call has ended."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from .. import Error, _native

SAVING = "saving"
"""The name of the agreement with which every way to save begins."""

_pending: list[FrameType | None] = []


@contextmanager
def put_off(handle: Callable[[], _native.Handle | None]) -> Iterator[None]:
    """Surrounds a collective call. A second Ctrl-C is not put off."""
    former = signal.getsignal(signal.SIGINT)
    is_outermost = callable(former) and not isinstance(former, _PutOff)
    can_wait = is_outermost and threading.current_thread() is threading.main_thread()
    if can_wait:
        signal.signal(signal.SIGINT, _PutOff(former))  # type: ignore[arg-type]
    try:
        yield
    except Error as error:
        was_interrupt(error, handle())
        raise
    finally:
        if can_wait:
            signal.signal(signal.SIGINT, former)
            if _pending:
                former(signal.SIGINT, _pending.pop())  # type: ignore[misc, operator]


class _PutOff:
    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self._handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _pending:
            self._handler(number, _pending.pop())
        else:
            _pending.append(frame)


def was_interrupt(error: Error, handle: _native.Handle | None) -> bool:
    """One rank may be interrupted just before a step and save, while another has begun that step.
    Their calls then disagree. All ranks get that error, and learn here whether this was why."""
    if handle is None or f"[the call is {SAVING}]" not in str(error) or "_asked" in vars(error):
        return False
    vars(error)["_asked"] = True
    for _ in range(20):  # a launcher passes the signal on to one rank after another
        if not _pending:
            time.sleep(0.01)
    return bool(handle.merge_bits("an interrupt", [bool(_pending)])[0])
