# SPDX-License-Identifier: Apache-2.0
"""HDF5 checkpoints of one or several drop-in optimizers, with the rest of their model."""

import dataclasses
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, TypeAlias

from torch import Tensor, nn
from torch.autograd.graph import increment_version

from .. import BackgroundSaver, Error, LoadResult, Optimizer, Piece, SaveResult, _checkpoint
from .._checkpoint import MODEL_PREFIX, ONLY_NAME, Location, Value
from .._settings import Array
from . import _matching, _model_entries, _tensors, _values
from ._blocks import block_of
from ._engine import Engine
from ._matching import Names
from ._tracking import TrackingOptimizer

if TYPE_CHECKING:
    from ._saving import SavingOptimizer

Optimizers: TypeAlias = "SavingOptimizer | Mapping[str, SavingOptimizer]"
_STORED_KEY = "torch.model"
"""In a file that was saved with a model, this entry lists the names of the stored arrays."""
_OTHER_STATE_KEY = "torch.model_state"


def _prefix(name: str) -> str:
    """Returns the prefix of the entries that this optimizer adds to a file."""
    return "torch." if name == ONLY_NAME else f"torch.optimizers.{name}."


def _entries_of(name: str, values: Mapping[str, Value]) -> dict[str, Value]:
    prefix = _prefix(name)
    return {key.removeprefix(prefix): x for key, x in values.items() if key.startswith(prefix)}


class _File:
    """The optimizers and the model of one save or load."""

    def __init__(self, optimizers: Optimizers, model: nn.Module | None = None) -> None:
        self.named = (
            dict(optimizers) if isinstance(optimizers, Mapping) else {ONLY_NAME: optimizers}
        )
        if not self.named or not all(isinstance(o, TrackingOptimizer) for o in self.named.values()):
            raise Error(
                f"optimizer is {optimizers!r}, expected one of fusestep.torch or several by name; "
                "keep FusedLBFGS and FusedBroyden by their state_dict"
            )
        self.first = next(iter(self.named.values()))
        self.model = model
        self.engines: dict[str, Engine] = {}

    @contextmanager
    def opened(self, call: str) -> Iterator[dict[str, Optimizer]]:
        with ExitStack() as stack:
            for name, optimizer in self.named.items():
                stack.enter_context(optimizer._collective_call())
                if call != "load":
                    optimizer._agree_to_save()
                self.engines[name] = stack.enter_context(optimizer._engine_for_file(call))
                optimizer._agree(call)
            yield {name: engine.library for name, engine in self.engines.items()}

    def names(self, optimizer: str) -> dict[Tensor, Names]:
        in_model = {} if self.model is None else _model_entries.names_in(self.model)
        return {
            param: Names(name, in_model.get(param, given))
            for param, (name, given) in self.named[optimizer]._names_of_params().items()
        }

    def tensors(self, arrays: Mapping[str, Array] | None) -> dict[str, Any]:
        trained = [param for engine in self.engines.values() for param in engine.gradients.params]
        return dict(arrays or {}) | (
            {} if self.model is None else _model_entries.untrained(self.model, trained)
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
    values: Mapping[str, Any] | None = None,
    arrays: Mapping[str, Array] | None = None,
    per_rank: Iterable[str] = (),
    pieces: Mapping[str, Piece] | None = None,
    writers: int = 0,
    hints: Mapping[str, str | int] | None = None,
    allow_non_finite: bool = False,
) -> SaveResult:
    """Writes the trained weights, their state and the groups' settings to one HDF5 file.

    With `model`, the file has all the rest of the model's state too. `values` may hold lists,
    dictionaries and bytes, such as a scheduler's `state_dict`. With `saver`, a thread writes the
    file. The other keywords are those of `fusestep.save`.
    """
    file = _File(optimizer, model)
    with file.opened("save") as libraries:
        entries = {name: _values.encoded(name, value) for name, value in (values or {}).items()}
        for name, each in file.named.items():
            own = each._values_for_file(file.engines[name])
            own["names"] = json.dumps(list(file.names(name).values()))
            entries |= {_prefix(name) + key: value for key, value in own.items()}
        tensors = file.tensors(arrays)
        if model is not None:
            entries[_STORED_KEY] = json.dumps(list(tensors))
            if other_state := _model_entries.other_state(model):
                entries[_OTHER_STATE_KEY] = _values.encoded("the model's state_dict", other_state)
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


class _Loading:
    """One load. It starts again if the parameters must first take the names of the file."""

    def __init__(self, file: _File, allow_missing: bool, allow_extra: bool) -> None:
        self.file, self.allow_missing, self.allow_extra = file, allow_missing, allow_extra
        self.renames: dict[str, dict[Tensor, str]] = {}

    def preview(self, values: Mapping[str, Value], tensors: Mapping[str, Sequence[str]]) -> None:
        stored = [each for each in _stored(values) if each.startswith(MODEL_PREFIX)]
        stored += values.keys() & {_OTHER_STATE_KEY}
        if stored and self.file.model is None and not self.allow_extra:
            raise Error(
                f'the file has a model\'s "{stored[0].removeprefix(MODEL_PREFIX)}", which would be '
                "left out; pass model, or allow_extra to do without"
            )
        for optimizer in self.file.named:
            own = self.file.names(optimizer)
            saved = [
                Names(*each)
                for each in json.loads(str(values.get(_prefix(optimizer) + "names", "[]")))
            ]
            found = _matching.names_in_file(list(own.values()), saved, tensors[optimizer])
            regroups = self.file.named[optimizer]._regroups_for(_entries_of(optimizer, values))
            if regroups or found != [each.tensor for each in own.values()]:
                self.renames[optimizer] = dict(zip(own, found, strict=True))
        if self.renames:
            raise Error("the parameters have other names in the file")

    def read(
        self,
        libraries: dict[str, Optimizer],
        place: Location,
        restore: str,
        tensors: Mapping[str, Any],
        per_rank: Iterable[str] = (),
        pieces: Mapping[str, Piece] | None = None,
    ) -> tuple[LoadResult, dict[str, dict[str, str]]]:
        found, blocks = self.file.arrays_and_pieces("load", tensors, pieces)
        with _model_entries.advising():
            loaded = _checkpoint.load_with_groups(
                libraries,
                place,
                found,
                per_rank,
                blocks,
                restore=restore,
                keep_settings=True,
                allow_missing=self.allow_missing,
                allow_extra=self.allow_extra,
                preview=self.preview,
            )
        if loaded[0].loaded:
            increment_version([each for each in tensors.values() if isinstance(each, Tensor)])
        return loaded

    def attempt(
        self, path: Location, arrays: Mapping[str, Array] | None, **entries: Any
    ) -> tuple[LoadResult, dict[str, dict[str, str]]]:
        file = self.file
        with file.opened("load") as libraries:
            tensors = file.tensors(arrays)
            result, groups = self.read(libraries, path, "everything", tensors, **entries)
            if file.model is not None and result.missing:
                # These were frozen when the file was written, and are trained now.
                stored = set(_stored(result.values)) - tensors.keys()
                every = _model_entries.untrained(file.model, [])
                if thawed := {name: each for name, each in every.items() if name in stored}:
                    self.read(libraries, result.path, "state", thawed)
            for name, each in file.named.items() if result.loaded else ():
                each._take_loaded_state(file.engines[name])
        return result, groups

    def run(self, *arguments: Any, **entries: Any) -> tuple[LoadResult, dict[str, dict[str, str]]]:
        for _ in range(8):  # a folder's damaged files may each have other names
            try:
                return self.attempt(*arguments, **entries)
            except Error:
                if not self.renames:
                    raise
            for name, renames in self.renames.items():
                self.file.named[name]._rename(renames)
            self.renames = {}
        return self.attempt(*arguments, **entries)


def _stored(values: Mapping[str, Value]) -> list[str]:
    return list(json.loads(str(values.get(_STORED_KEY, "[]"))))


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

    With `model`, it loads the rest of the model's state too. The other keywords are as in
    `fusestep.load`. The groups' settings come from the file, as with `load_state_dict`.
    """
    file = _File(optimizer, model)
    per_rank = [per_rank] if isinstance(per_rank, str) else list(per_rank)
    loading = _Loading(file, allow_missing, allow_extra)
    result, groups = loading.run(path, arrays, per_rank=per_rank, pieces=pieces)
    if not result.loaded:
        return result
    for name, each in file.named.items():
        own = _entries_of(name, result.values)
        each._take_loaded_values(file.engines[name], own, groups.get(name, {}))
    values = {name: _values.decoded(value) for name, value in result.values.items()}
    if model is not None and _OTHER_STATE_KEY in values:
        _model_entries.unwrapped(model).load_state_dict(values[_OTHER_STATE_KEY], strict=False)
    return dataclasses.replace(result, values=values)


def export_weights(optimizer: Optimizers, path: str | os.PathLike[str]) -> None:
    """Writes only the trained weights, as fp64 or fp32, from the masters where there are any."""
    with _File(optimizer).opened("export_weights") as libraries:
        _checkpoint.export_weights(libraries, path)
