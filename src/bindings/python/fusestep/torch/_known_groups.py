# SPDX-License-Identifier: Apache-2.0
"""Lets a step skip the search for edits, which on a small model takes longer than the kernels."""

from collections.abc import Iterable
from typing import Any

from .. import Average, _native
from ._contents import contents_of
from ._engine import Engine
from ._groups import SHOWN_KEY, ParamGroup

_READ_EACH_STEP = frozenset(("lr", "step", SHOWN_KEY, "found_inf", "grad_scale", "_internals"))
_NOT_SETTINGS = _READ_EACH_STEP | {"params", "param_names"}
_IMMUTABLE = frozenset((bool, int, float, str, type(None), Average))


def _are_immutable(values: Iterable[object]) -> bool:
    return all(
        type(value) in _IMMUTABLE or (type(value) is tuple and _are_immutable(value))
        for value in values
    )


class KnownGroups:
    """Remembers an optimizer's attributes and groups as the engine last saw them."""

    def __init__(
        self,
        attributes: dict[str, Any],
        groups: list[ParamGroup],
        engine: Engine,
        masters: list[ParamGroup],
    ) -> None:
        self._groups, self._engine, self._live = groups, engine, engine.live
        self._containers = (
            groups,
            *groups,
            *(group["params"] for group in (*groups, *masters)),
            *masters,
        )
        self._items = contents_of((attributes, *self._containers), _READ_EACH_STEP)
        self._rates = [group.settings.rules[0].lr for group in engine.groups]
        self._idle = [*engine.frozen, *(member.param for member in engine.live.without_state)]

    @staticmethod
    def can_follow(groups: list[ParamGroup]) -> bool:
        """Whether all settings are immutable. A list or a tensor could change unnoticed."""
        values = {id(v): v for group in groups for k, v in group.items() if k not in _NOT_SETTINGS}
        return {*map(type, groups)} <= {dict} and _are_immutable(values.values())

    def take_rates(self, attributes: dict[str, Any]) -> bool:
        """Sends the engine any new learning rates. False if something else has changed."""
        containers = (attributes, *self._containers)
        if self._engine.live is not self._live or not _native.contents_are(containers, self._items):
            return False
        for param in self._idle:
            if param.grad is not None:
                return False
        for index, group in enumerate(self._groups):
            if group.get("step") is not group.get(SHOWN_KEY):
                return False
            if (lr := float(group["lr"])) != self._rates[index]:
                self._rates[index] = float("nan")  # in case of an interrupt
                self._engine.send_rate(index, lr)
                self._rates[index] = lr
        return True
