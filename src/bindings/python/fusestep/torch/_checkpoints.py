# SPDX-License-Identifier: Apache-2.0
"""HDF5 checkpoints of one or several drop-in optimizers, with the rest of their model."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, TypeAlias

from torch import Tensor, nn
from torch.autograd.graph import increment_version

from .. import BackgroundSaver, Error, LoadResult, Optimizer, Piece, SaveResult, _checkpoint
from .._checkpoint import ONLY_NAME, Location, Value
from .._settings import Array
from . import _model_entries, _tensors
from ._blocks import block_of
from ._engine import Engine
from ._tracking import TrackingOptimizer

if TYPE_CHECKING:
    from ._saving import SavingOptimizer

Optimizers: TypeAlias = "SavingOptimizer | Mapping[str, SavingOptimizer]"
_STORED_KEY = "torch.model"
"""In a file that was saved with a model, this entry lists the names of the stored arrays."""


def _prefix(name: str) -> str:
    """Returns the prefix of the entries that this optimizer adds to a file."""
    return "torch." if name == ONLY_NAME else f"torch.optimizers.{name}."


class _File:
    """The optimizers of one save or load."""

    def __init__(self, optimizers: Optimizers) -> None:
        self.named = (
            dict(optimizers) if isinstance(optimizers, Mapping) else {ONLY_NAME: optimizers}
        )
        if not self.named or not all(isinstance(o, TrackingOptimizer) for o in self.named.values()):
            raise Error(
                f"optimizer is {optimizers!r}, expected one of fusestep.torch or several by name"
            )
        self.first = next(iter(self.named.values()))
        self.engines: dict[str, Engine] = {}

    @contextmanager
    def opened(self, call: str) -> Iterator[dict[str, Optimizer]]:
        with ExitStack() as stack:
            for name, optimizer in self.named.items():
                with optimizer._collective_call():
                    self.engines[name] = stack.enter_context(optimizer._engine_for_file(call))
                    optimizer._agree(call)
            with self.first._collective_call():
                yield {name: engine.library for name, engine in self.engines.items()}

    def tensors(
        self, model: nn.Module | None, arrays: Mapping[str, Array] | None
    ) -> dict[str, Any]:
        trained = [param for engine in self.engines.values() for param in engine.gradients.params]
        return dict(arrays or {}) | (
            {} if model is None else _model_entries.untrained(model, trained)
        )

    def arrays_and_pieces(
        self, call: str, tensors: Mapping[str, Any], pieces: Mapping[str, Piece] | None
    ) -> tuple[dict[str, Array], dict[str, Piece]]:
        found = dict(pieces or {})
        for name, tensor in tensors.items():
            if isinstance(tensor, Tensor) and _tensors.is_sharded(tensor):
                self.first._check_whole(name, tensor, call)
                assert self.first._comm is not None
                found[name] = block_of(name, tensor, self.first._comm.Get_size()).piece
        return {name: _model_entries.as_array(each) for name, each in tensors.items()}, found


def save(
    optimizer: Optimizers,
    path: Location,
    *,
    model: nn.Module | None = None,
    saver: BackgroundSaver | None = None,
    values: Mapping[str, Value] | None = None,
    arrays: Mapping[str, Array] | None = None,
    per_rank: Iterable[str] = (),
    pieces: Mapping[str, Piece] | None = None,
    writers: int = 0,
    hints: Mapping[str, str | int] | None = None,
    allow_non_finite: bool = False,
) -> SaveResult:
    """Writes the trained weights, their state and the groups' settings to one HDF5 file.

    With `model`, the file has its buffers and frozen parameters too. With `saver`, a thread writes
    it. The other keywords are those of `fusestep.save`.
    """
    file = _File(optimizer)
    with file.opened("save") as libraries:
        entries = dict(values or {})
        for name, each in file.named.items():
            own = each._values_for_file(file.engines[name])
            entries |= {_prefix(name) + key: value for key, value in own.items()}
        tensors = file.tensors(model, arrays)
        if model is not None:
            entries[_STORED_KEY] = json.dumps(list(tensors))
        arrays, pieces = file.arrays_and_pieces("save", tensors, pieces)
        return (_checkpoint.save if saver is None else saver.save)(
            libraries,
            path,
            values=entries,
            arrays=arrays,
            per_rank=per_rank,
            pieces=pieces,
            writers=writers,
            hints=hints,
            allow_non_finite=allow_non_finite,
        )


def load(
    optimizer: Optimizers,
    path: Location,
    *,
    model: nn.Module | None = None,
    allow_missing: bool = False,
    allow_extra: bool = False,
    arrays: Mapping[str, Array] | None = None,
    per_rank: Iterable[str] = (),
    pieces: Mapping[str, Piece] | None = None,
) -> LoadResult:
    """Loads what `save` wrote into the parameters and the optimizers, on any number of ranks.

    With `model`, it loads the buffers and frozen parameters too. The other keywords are those of
    `fusestep.load`.
    """
    file = _File(optimizer)
    with file.opened("load") as libraries:

        def read(
            place: Location, restore: str, tensors: Mapping[str, Any], **entries: Any
        ) -> tuple[LoadResult, dict[str, dict[str, str]]]:
            found, blocks = file.arrays_and_pieces("load", tensors, entries.get("pieces"))
            with _model_entries.advising():
                loaded = _checkpoint.load_with_groups(
                    libraries,
                    place,
                    found,
                    entries.get("per_rank", ()),
                    blocks,
                    restore=restore,
                    keep_settings=True,
                    allow_missing=allow_missing,
                    allow_extra=allow_extra,
                )
            if loaded[0].loaded:
                increment_version([each for each in tensors.values() if isinstance(each, Tensor)])
            return loaded

        tensors = file.tensors(model, arrays)
        result, groups = read(path, "everything", tensors, per_rank=per_rank, pieces=pieces)
        if not result.loaded:
            return result
        if model is not None and result.missing:
            # These were frozen when the file was written, and are trained now.
            stored = set(json.loads(str(result.values.get(_STORED_KEY, "[]")))) - tensors.keys()
            thawed = {k: v for k, v in _model_entries.untrained(model, []).items() if k in stored}
            if thawed:
                read(result.path, "state", thawed)
        for name, each in file.named.items():
            each._take_loaded_state(file.engines[name])
    for name, each in file.named.items():
        own = {
            key.removeprefix(_prefix(name)): value
            for key, value in result.values.items()
            if key.startswith(_prefix(name))
        }
        each._take_loaded_values(file.engines[name], own, groups.get(name, {}))
    return result


def export_weights(optimizer: Optimizers, path: str | os.PathLike[str]) -> None:
    """Writes only the trained weights, as fp64 or fp32, from the masters where there are any."""
    with _File(optimizer).opened("export_weights") as libraries:
        _checkpoint.export_weights(libraries, path)
