# SPDX-License-Identifier: Apache-2.0
"""Parameter groups whose step a graph has captured. Python does not run during a replay, so an
assignment must reach the graph at once, or be refused."""

from collections.abc import Callable
from typing import Any, NoReturn, SupportsIndex

import torch
from torch import Tensor

from .. import Error
from . import _graphs
from ._groups import SHOWN_KEY, ParamGroup, Settings

_ABSENT = object()


class Capture:
    """What the graphs hold of one group."""

    def __init__(
        self,
        index: int,
        group: ParamGroup,
        settings_of: Callable[[ParamGroup, float], Settings],
        rates: dict[int, Tensor],
    ) -> None:
        """`rates` has the tensor `lr` of each group that has one."""
        self.index, self.rate, self._settings_of = index, rates.get(index), settings_of
        self._settings = settings_of(group, 0.0)
        self._shares_rate = self.rate is not None and (
            [rate.data_ptr() for rate in rates.values()].count(self.rate.data_ptr()) > 1
        )

    def _refuse(self, what: str, remedy: str = "") -> NoReturn:
        raise Error(
            f"a graph has captured group {self.index}, and its replays would miss a change of "
            f"{what}; call forget_graphs() first, and capture again{remedy}"
        )

    def admit(self, old: ParamGroup, new: ParamGroup) -> None:
        """Raises if a replay would miss the change. A new `lr` moves into the graph's tensor."""
        changed = [key for key in old | new if old.get(key, _ABSENT) is not new.get(key, _ABSENT)]
        if "params" in changed and [*map(id, new.get("params", ()))] != [*map(id, old["params"])]:
            self._refuse("params")
        if "step" in changed and SHOWN_KEY not in changed:  # the optimizer itself writes both
            self._refuse("step", ", or use set_step")
        if not self._has_settings_of(new):
            self._refuse(", ".join(map(str, changed)) or "a setting")
        if "lr" in changed:
            self._admit_rate(old["lr"], new.get("lr"))
            new["lr"] = old["lr"]

    def _has_settings_of(self, group: ParamGroup) -> bool:
        try:
            return not _graphs.tensor_keys(group) and (
                self._settings_of(group, 0.0) == self._settings
            )
        except KeyError:
            return False

    def _admit_rate(self, old: Any, new: Any) -> None:
        if self.rate is None or new is None:
            if torch.is_tensor(new) or new != old:
                self._refuse("lr", " with a tensor on the parameters' device as lr")
        elif self._shares_rate:
            self._refuse("its lr alone", " with a tensor lr for each group, or fill the shared one")
        else:
            self.rate.detach().fill_(new.detach().reshape(()) if torch.is_tensor(new) else new)


def _guarded(method: Callable[..., Any]) -> Any:
    def guarded(self: "CapturedGroup", /, *arguments: Any, **keywords: Any) -> Any:
        new = dict(self.plain)
        result = method(new, *arguments, **keywords)
        self.become(new)
        return self if result is new else result

    return guarded


class CapturedGroup(dict[str, Any]):
    """Takes a group's place at its first capture, since a plain dict cannot report a change."""

    def __init__(self, plain: ParamGroup) -> None:
        super().__init__(plain)
        self.plain = plain
        """The dictionary that it replaced, which the caller may still hold. Both stay equal."""
        self.capture: Capture | None = None

    __setitem__ = _guarded(dict.__setitem__)
    __delitem__ = _guarded(dict.__delitem__)
    __ior__ = _guarded(dict.__ior__)
    clear = _guarded(dict.clear)
    pop = _guarded(dict.pop)
    popitem = _guarded(dict.popitem)
    setdefault = _guarded(dict.setdefault)
    update = _guarded(dict.update)

    def catch_up(self) -> None:
        """Deals with the edits that it could not see: of `plain`, or within a list."""
        self.become(dict(self.plain))

    def become(self, new: ParamGroup) -> None:
        capture, is_late = self.capture, self.plain.get("lr") is not self.get("lr")
        if capture is not None:
            capture.admit(self, new)
        for each in self.plain, self:
            dict.update(each, new)
            for key in each.keys() - new.keys():
                dict.__delitem__(each, key)
        if is_late and capture is not None and capture.rate is not None:
            raise Error(
                f"the lr of group {capture.index} was assigned through a reference from before the "
                "capture, so replays have missed it until now; take the group from param_groups "
                "again after a capture"
            )

    def __reduce_ex__(self, _: SupportsIndex, /) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())
