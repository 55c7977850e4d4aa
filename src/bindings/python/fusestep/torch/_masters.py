# SPDX-License-Identifier: Apache-2.0
"""Apex's `param_groups_master`: the masters, laid out as `param_groups` is."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from . import _tensors
from ._formats import MASTER_KEY
from ._groups import ParamGroup
from ._member import Entries


class MasterGroups:
    """The lists that the caller was given, and their former contents, to detect assignments."""

    def __init__(self, groups: list[ParamGroup]) -> None:
        self.groups = groups
        self._params: list[list[Tensor]] = []
        self._shown: list[list[Any]] = []

    def show(self, groups: Sequence[ParamGroup], state: Entries, wanted: Sequence[bool]) -> None:
        """Fills the lists. A parameter that needs no master appears itself, or as None if its group
        has no `master_weights`."""
        self._params = [list(group["params"]) for group in groups]
        self._shown = [
            [_master_of(param, state) if wants else None for param in params]
            for params, wants in zip(self._params, wanted, strict=True)
        ]
        self.groups[len(groups) :] = []
        self.groups += ({"params": []} for _ in groups[len(self.groups) :])
        for group, masters in zip(self.groups, self._shown, strict=True):
            group["params"][:] = masters

    def assignments(self) -> list[tuple[Tensor, Any]]:
        return [
            (param, new)
            for group, params, shown in zip(self.groups, self._params, self._shown, strict=False)
            for param, new, old in zip(params, group["params"], shown, strict=False)
            if new is not old
        ]


def _master_of(param: Tensor, state: Entries) -> Tensor:
    master = state.get(param, {}).get(MASTER_KEY)
    return _tensors.local(param).detach() if master is None else _tensors.local(master)


def paired(groups: Sequence[ParamGroup], masters: Sequence[ParamGroup] | None) -> list[Any]:
    """Pairs each parameter with its master, or with None if `masters` is None."""
    params = [param for group in groups for param in group["params"]]
    if masters is None:
        return [(param, None) for param in params]
    sizes, found = ([len(group["params"]) for group in each] for each in (groups, masters))
    if sizes != found:
        raise ValueError(f"param_groups_master has groups of sizes {found}, expected {sizes}")
    return list(zip(params, (each for group in masters for each in group["params"]), strict=True))
