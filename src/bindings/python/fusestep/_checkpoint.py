# SPDX-License-Identifier: Apache-2.0
"""HDF5 checkpoints: the same files as in C++."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from . import _native
from ._optimizer import Optimizer, collective
from ._settings import Array

Value: TypeAlias = int | float | str


@dataclass(frozen=True)
class Folder:
    """Numbered checkpoints. A save adds one and keeps the newest; a load takes the newest whole."""

    path: str | os.PathLike[str]
    keep: int = 3


Location: TypeAlias = str | os.PathLike[str] | Folder


@dataclass(frozen=True)
class SaveResult:
    path: str


@dataclass(frozen=True)
class LoadResult:
    loaded: bool
    """False only for a Folder that holds no checkpoint yet."""
    path: str
    values: dict[str, Value]
    missing: list[str]
    extra: list[str]
    encoded_again: list[str]
    """Tensors whose 8-bit moments may have been rounded on the way in."""
    passed_over: dict[str, str]
    """A Folder's newer files that are damaged, each with the reason."""


def _path_and_keep(location: Location) -> tuple[str, int | None]:
    if isinstance(location, Folder):
        return os.fspath(location.path), location.keep
    return os.fspath(location), None


def _plain_value(name: str, value: Any) -> Value:
    """NumPy's and PyTorch's scalars count as the numbers that they hold."""
    plain = value
    with suppress(AttributeError, RuntimeError, ValueError):
        plain = value.item()
    if isinstance(plain, float | str) or (isinstance(plain, int) and -(2**63) <= plain < 2**63):
        return int(plain) if isinstance(plain, bool) else plain
    raise _native.Error(
        f'entry "{name}" is {value!r}, expected a string, a real number or a 64-bit signed integer'
    )


@collective
def save(
    optimizer: Optimizer,
    location: Location,
    *,
    values: Mapping[str, Value] | None = None,
    arrays: Mapping[str, Array] | None = None,
) -> SaveResult:
    """Writes the weights, the state and the caller's own entries."""
    path, keep = _path_and_keep(location)
    plain = {name: _plain_value(name, value) for name, value in (values or {}).items()}
    return SaveResult(_native.save(optimizer._handle, path, keep, plain, dict(arrays or {})))


@collective
def load(
    optimizer: Optimizer,
    location: Location,
    *,
    restore: Literal["everything", "weights", "state"] = "everything",
    keep_settings: bool = False,
    allow_missing: bool = False,
    allow_extra: bool = False,
    arrays: Mapping[str, Array] | None = None,
) -> LoadResult:
    """Verifies a file and reads it, on any number of ranks. `arrays` are filled in place."""
    flags = keep_settings, allow_missing, allow_extra
    return load_with_groups(optimizer, location, restore, flags, arrays or {})[0]


def load_with_groups(
    optimizer: Optimizer,
    location: Location,
    restore: str,
    flags: tuple[bool, bool, bool],
    arrays: Mapping[str, Array],
) -> tuple[LoadResult, dict[str, str]]:
    """Also returns the group that each tensor has in the file."""
    path, keep = _path_and_keep(location)
    fields = _native.load(optimizer._handle, path, keep, restore, *flags, dict(arrays))
    groups = fields.pop("groups")
    return LoadResult(**fields), groups
