# SPDX-License-Identifier: Apache-2.0
"""HDF5 checkpoints: the same files as in C++."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import wraps
from types import SimpleNamespace
from typing import Any, Literal, TypeAlias, TypeVar, cast

from . import _native, _ranks
from ._optimizer import Optimizer
from ._settings import Array, Piece

Value: TypeAlias = int | float | str


@dataclass(frozen=True)
class Folder:
    """A folder of numbered checkpoints. A save adds a file to it, and leaves the run's `keep`
    newest, and all of other runs. A load takes the newest file that is not damaged."""

    path: str | os.PathLike[str]
    keep: int = 3


Location: TypeAlias = str | os.PathLike[str] | Folder
Optimizers: TypeAlias = Optimizer | Mapping[str, Optimizer]
ONLY_NAME = "optimizer"
MODEL_PREFIX = "torch.model."
"""Starts the entries that hold a model's buffers. As under DDP, rank 0's stand for all."""


@dataclass(frozen=True)
class SaveResult:
    """What a save did."""

    path: str
    in_background: bool = False
    """If true, the file is complete only after `BackgroundSaver.wait`."""
    foreground_reason: str = ""
    """Why a `BackgroundSaver` could not use the background."""


@dataclass(frozen=True)
class LoadResult:
    """What a load found. With several optimizers, it names a tensor as "optimizer/tensor"."""

    loaded: bool
    """False only for a Folder that holds no checkpoint yet."""
    path: str
    values: dict[str, Value]
    """Your own numbers and strings."""
    missing: list[str]
    """Tensors that the file lacks, with `allow_missing`."""
    extra: list[str]
    """Tensors that only the file has, with `allow_extra`."""
    encoded_again: list[str]
    """Tensors whose bf16 or 8-bit moments the load may have rounded."""
    passed_over: dict[str, str]
    """A Folder's newer files that are damaged, each with the reason."""
    replaced_settings: list[str] = field(default_factory=list)
    """A line for each of the program's settings that the file's has replaced, with both values."""
    from_first_rank: list[str] = field(default_factory=list)
    """Entries that differed between the ranks which saved them, and are now rank 0's on all."""


def _path_and_keep(location: Location) -> tuple[bytes, int | None]:
    if isinstance(location, Folder):
        return os.fsencode(location.path), location.keep
    return os.fsencode(location), None


def _plain_value(name: str, value: Any) -> int | float | bytes:
    """NumPy's and PyTorch's scalars count as the numbers that they hold."""
    plain = value
    with suppress(AttributeError, RuntimeError, ValueError):
        plain = value.item()
    if isinstance(plain, str):
        with suppress(UnicodeError):
            return plain.encode(errors="surrogateescape")
    if isinstance(plain, float) or (isinstance(plain, int) and -(2**63) <= plain < 2**63):
        return int(plain) if isinstance(plain, bool) else plain
    raise _native.Error(
        f'entry "{name}" is {value!r}, expected a string, a real number or a 64-bit signed integer'
    )


def _entries(
    arrays: Mapping[str, Array] | None, per_rank: Iterable[str], pieces: Mapping[str, Piece] | None
) -> dict[str, object]:
    names = {per_rank} if isinstance(per_rank, str) else set(per_rank)
    return {"arrays": dict(arrays or {}), "per_rank": names, "pieces": dict(pieces or {})}


class _Saving:
    """A background save. It keeps a failed save's error until `wait` has raised it."""

    def __init__(self) -> None:
        self.saver = _native.Saver()
        self.lock = threading.RLock()
        self._error: str | None = None  # an exception would keep its frames, and the saver, alive

    def finish(self) -> None:
        with self.lock:
            try:
                self.saver.wait()
            except _native.Error as error:
                self._error = str(error)

    def wait(self) -> None:
        with self.lock:
            self.finish()
            error, self._error = self._error, None
        if error is not None:
            raise _native.Error(error)

    def close(self) -> None:
        try:
            self.wait()
        except _native.Error as error:
            _native.report_lost_save(str(error))


_latest_saving: weakref.WeakKeyDictionary[Optimizer, weakref.ref[_Saving]] = (
    weakref.WeakKeyDictionary()
)


def _by_name(optimizers: Optimizers) -> dict[str, Optimizer]:
    return dict(optimizers) if isinstance(optimizers, Mapping) else {ONLY_NAME: optimizers}


_Call = TypeVar("_Call", bound=Callable[..., Any])


def _collective(call: _Call) -> _Call:
    """Makes a call raise its errors on all ranks, including errors about its arguments."""

    @wraps(call)
    def marked(*arguments: Any, **keywords: Any) -> Any:
        given = (each for each in arguments if not isinstance(each, BackgroundSaver))
        listed = _by_name(next(given, keywords.get("optimizer", {}))).values()
        sharded = (o._handle for o in listed if isinstance(o, Optimizer) and o._is_sharded)
        with _ranks.raising_on_all(None, lambda: next(sharded, None)):
            return call(*arguments, **keywords)

    return cast(_Call, marked)


def _handles_of(optimizers: Optimizers) -> dict[str, _native.Handle]:
    named = _by_name(optimizers)
    if not named or not all(isinstance(each, Optimizer) for each in named.values()):
        raise _native.Error(
            f"optimizer is {optimizers!r}, expected a fusestep.Optimizer or several by name; "
            "fusestep.torch has the calls for its classes"
        )
    for each in named.values():  # over a process group, two saves would mix up their messages
        if each in _latest_saving and (saving := _latest_saving[each]()):
            saving.finish()
    return {name: each._handle for name, each in named.items()}


def _save(
    saver: "_native.Saver | None",
    optimizer: Optimizers,
    location: Location,
    values: Mapping[str, Value] | None,
    arrays: Mapping[str, Array] | None,
    per_rank: Iterable[str],
    pieces: Mapping[str, Piece] | None,
    writers: int,
    hints: Mapping[str, str | int] | None,
    allow_non_finite: bool,
) -> SaveResult:
    handles = _handles_of(optimizer)
    options = SimpleNamespace(
        **_entries(arrays, per_rank, pieces),
        values={name: _plain_value(name, value) for name, value in (values or {}).items()},
        writers=writers,
        hints={key: str(value) for key, value in (hints or {}).items()},
        allow_non_finite=allow_non_finite,
        impl_of_first_rank={
            str(name) for name in arrays or () if str(name).startswith(MODEL_PREFIX)
        },
    )
    return SaveResult(*_native.save(handles, *_path_and_keep(location), options, saver))


@_collective
def save(
    optimizer: Optimizers,
    location: Location,
    *,
    values: Mapping[str, Value] | None = None,
    arrays: Mapping[str, Array] | None = None,
    per_rank: Iterable[str] = (),
    pieces: Mapping[str, Piece] | None = None,
    writers: int = 0,
    hints: Mapping[str, str | int] | None = None,
    allow_non_finite: bool = False,
) -> SaveResult:
    """Writes the weights and the state to one HDF5 file.

    `optimizer` is an `Optimizer`, or a dictionary of several by name. `location` is a path or a
    `Folder`. `values` and `arrays` are your own entries. Each rank loads its own again; on another
    number of ranks all get rank 0's, and those listed in `per_rank` are refused. An entry in
    `pieces` is a block of a global array. `writers` limits the ranks that write; 0 means one on
    each node. `hints` go to MPI-IO.

    If a weight is NaN or a moment is not finite, it raises and leaves the old files. To look at
    such state, save it to a path with `allow_non_finite`.
    """
    return _save(
        None,
        optimizer,
        location,
        values,
        arrays,
        per_rank,
        pieces,
        writers,
        hints,
        allow_non_finite,
    )


class BackgroundSaver:
    """Saves checkpoints while training goes on, from a copy of this rank's share of the file.
    Python waits for a running save before it exits. If a save fails unseen, the error is printed
    and the process ends with status 1."""

    def __init__(self) -> None:
        self._saving = _Saving()
        self._finalizer = _ranks.finalize(self, self._saving.close)

    @_collective
    def save(
        self,
        optimizer: Optimizers,
        location: Location,
        *,
        values: Mapping[str, Value] | None = None,
        arrays: Mapping[str, Array] | None = None,
        per_rank: Iterable[str] = (),
        pieces: Mapping[str, Piece] | None = None,
        writers: int = 0,
        hints: Mapping[str, str | int] | None = None,
        allow_non_finite: bool = False,
    ) -> SaveResult:
        """Waits for the previous save, copies the state and returns while a thread writes the file.
        The arguments are those of `fusestep.save`."""
        saving = self._saving
        with saving.lock:
            saving.wait()
            result = _save(
                saving.saver,
                optimizer,
                location,
                values,
                arrays,
                per_rank,
                pieces,
                writers,
                hints,
                allow_non_finite,
            )
            for each in _by_name(optimizer).values():
                _latest_saving[each] = weakref.ref(saving)
            # At exit the latest finalizer runs first, and this must precede the process group's.
            self._finalizer.detach()
            self._finalizer = _ranks.finalize(self, saving.close)
        return result

    def wait(self) -> None:
        """Returns once the latest save is on the disk. If it failed, the first call raises."""
        self._saving.wait()


@_collective
def export_weights(optimizer: Optimizers, path: str | os.PathLike[str]) -> None:
    """Writes only the weights, as fp64 or fp32, from the masters where there are any."""
    handles = _handles_of(optimizer)
    _native.export_weights(handles, os.fsencode(path))


@_collective
def load(
    optimizer: Optimizers,
    location: Location,
    *,
    restore: Literal["everything", "weights", "state"] = "everything",
    keep_settings: bool | None = None,
    allow_missing: bool = False,
    allow_extra: bool = False,
    arrays: Mapping[str, Array] | None = None,
    per_rank: Iterable[str] = (),
    pieces: Mapping[str, Piece] | None = None,
) -> LoadResult:
    """Verifies a checkpoint and then loads it, on any number of ranks.

    The file's settings replace the program's, but the load raises if the program has changed them
    since the save. `keep_settings` then chooses: True for the program's, and False for the file's.

    `allow_missing` accepts a file that lacks some tensors, and `allow_extra` one that has more.
    `arrays` are filled in place from the entries of those names. `per_rank` and `pieces` are as in
    `save`.
    """
    return load_with_groups(
        optimizer,
        location,
        arrays,
        per_rank,
        pieces,
        restore=restore,
        keep_settings=keep_settings,
        allow_missing=allow_missing,
        allow_extra=allow_extra,
    )[0]


def load_with_groups(
    optimizer: Optimizers,
    location: Location,
    arrays: Mapping[str, Array] | None,
    per_rank: Iterable[str],
    pieces: Mapping[str, Piece] | None,
    **choices: object,
) -> tuple[LoadResult, dict[str, dict[str, str]]]:
    """Like `load`, but also returns each tensor's group in the file, for each optimizer."""
    handles = _handles_of(optimizer)
    options = SimpleNamespace(**_entries(arrays, per_rank, pieces), **choices)
    fields = _native.load(handles, *_path_and_keep(location), options)
    for key in "missing", "extra", "encoded_again":
        fields[key] = ["/".join(names) if len(handles) > 1 else names[1] for names in fields[key]]
    groups = fields.pop("groups")
    return LoadResult(**fields), groups
