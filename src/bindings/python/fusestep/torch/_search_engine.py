# SPDX-License-Identifier: Apache-2.0
"""The library's optimizer behind `FusedLBFGS` and `FusedBroyden`, and its state as tensors."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from .. import Broyden, Error, Group, Lbfgs, Optimizer, Sharding
from .._settings import Communicator
from . import _tensors
from ._groups import ParamGroup

Limits: TypeAlias = Mapping[Tensor, Mapping[str, Tensor]]
State: TypeAlias = dict[int, dict[str, Any]]
"""By the place of each parameter, as in a `state_dict`."""

SEARCH_KEY = "search"
"""In the first parameter's entry, what belongs to the search as a whole."""


def bounds_of(group: ParamGroup) -> dict[str, Any]:
    ends = {"lower_bound": -math.inf, "upper_bound": math.inf}
    return {key: end if group.get(key) is None else float(group[key]) for key, end in ends.items()}


def _addresses(arrays: Mapping[str, Tensor]) -> dict[str, int]:
    return {name: array.data_ptr() for name, array in arrays.items()}


class SearchEngine:
    def __init__(
        self,
        rule: Lbfgs | Broyden,
        groups: Sequence[ParamGroup],
        limits: Limits,
        comm: Communicator | None,
    ) -> None:
        self._rule = rule
        self._trained: dict[int, Tensor] = {}
        self._weights: list[Tensor] = []
        described, places = [], iter(range(sum(len(group["params"]) for group in groups)))
        for index, group in enumerate(groups):
            described.append(Group(f"group{index}", rule, **bounds_of(group)))
            for param, place in zip(group["params"], places, strict=False):
                if _tensors.is_dtensor(param):
                    raise Error(f"parameter {place} is a DTensor, expected a plain tensor")
                if param.requires_grad:
                    self._trained[place] = param
                    self._weights.append(_tensors.exported(f"parameter {place}", param))
                    own: Any = limits.get(param, {})
                    described[-1].add(f"param{place}", self._weights[-1], None, **own)
        if not self._weights:
            raise Error("no parameter requires a gradient, expected at least one")
        self._device = self._weights[0].device
        self._library = Optimizer(
            described,
            sharding=None if comm is None else Sharding(comm),
            stream=_tensors.stream_of(self._device),
        )

    @property
    def library(self) -> Optimizer:
        if (stream := _tensors.stream_of(self._device)) is not None:
            self._library._handle.use_stream(stream)
        return self._library

    def step(self, loss: float) -> None:
        gradients = [
            _tensors.conformed_gradient(f"param{place}", param, weight, weight.dtype)
            for (place, param), weight in zip(self._trained.items(), self._weights, strict=True)
        ]
        if not self._library._is_sharded and all(each is None for each in gradients):
            raise Error("no parameter has a gradient; the closure must call backward")
        library = self.library
        library._handle.borrow_gradients(gradients, to_dlpack)
        library.step(loss=loss, stream=_tensors.stream_of(self._device))
        increment_version(list(self._trained.values()))

    def restore_best(self) -> None:
        self.library.restore_best()
        increment_version(list(self._trained.values()))

    def _arrays(self, param: Tensor) -> Iterator[tuple[str, torch.dtype]]:
        """The names and types of a parameter's real arrays. Between calls, none has its weights."""
        real = param.dtype.to_real()
        yield from ((f"gradient_{copy}", real) for copy in range(2))
        for copy in range(getattr(self._rule, "history_size", 1) + 1):
            for name in "step", "gradient_change":
                is_narrow = getattr(self._rule, "narrow_history", False)
                yield f"{name}_{copy}", torch.float32 if is_narrow else real

    def state(self) -> State:
        library, state = self.library, {}
        for place, weight in zip(self._trained, self._weights, strict=True):
            like = _tensors.as_real(weight)
            entry = {key: torch.empty_like(like, dtype=dtype) for key, dtype in self._arrays(like)}
            for key, array in entry.items():
                library.read_state(f"param{place}", key, array)
            state[place] = entry
        arrays = {
            name: torch.zeros(shape, dtype=torch.float64, device="cpu")
            for name, shape in library._handle.search_shapes().items()
        }
        numbers = library._handle.export_search(_addresses(arrays))
        first: dict[str, Any] = {SEARCH_KEY: {"numbers": numbers, "arrays": arrays}}
        return state | {0: state.get(0, {}) | first}

    def fits(self, state: State) -> bool:
        """Whether the state is that of the same search over the same parameters."""
        arrays = state.get(0, {}).get(SEARCH_KEY, {}).get("arrays", {})
        shapes = {name: list(array.shape) for name, array in arrays.items()}
        saved = {place for place, entry in state.items() if "gradient_0" in entry}
        return (
            shapes == self.library._handle.search_shapes()
            and saved == self._trained.keys()
            and all(
                state[place]["gradient_0"].shape == _tensors.as_real(param).shape
                for place, param in self._trained.items()
            )
        )

    def load(self, state: State) -> None:
        library = self.library
        for place, param in self._trained.items():
            for key, dtype in self._arrays(param):
                library.write_state(f"param{place}", key, state[place][key].to(param.device, dtype))
        search = state[0][SEARCH_KEY]
        arrays = {
            name: array.to("cpu", torch.float64).contiguous()
            for name, array in search["arrays"].items()
        }
        library._handle.import_search(search["numbers"], _addresses(arrays))
