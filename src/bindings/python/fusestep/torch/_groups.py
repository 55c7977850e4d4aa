# SPDX-License-Identifier: Apache-2.0
"""The settings of a parameter group, as the library takes them, and their checks."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias, get_args

import torch
from torch import Tensor

from .. import (
    Adam,
    Average,
    Error,
    Group,
    Lamb,
    Lion,
    Rule,
    Schedule,
    ScheduleFree,
    Sgd,
    Soap,
    _native,
)
from .._settings import Master, Matrices, Moments

ParamGroup: TypeAlias = dict[str, Any]

SHOWN_KEY = "fusestep_steps"
"""In a live group, the `step` that the optimizer last showed. So an edit can be told from a value
that was only copied along with the group. In a `state_dict`, the optimizer's own count."""


OPTIMIZERS_KEYS = ("max_grad_norm", "seed", "comm", "overlap")
"""Options that a group cannot have for itself."""
_CONSTANT = Schedule()
_NO_SETTINGS = dict.fromkeys(("params", "param_names", "step", SHOWN_KEY))


class Settings(NamedTuple):
    rules: tuple[Rule, ...]
    """Each rule becomes one group in the library. Only FusedMuon has two."""
    maximize: bool
    average: Average | None
    master: Master | None
    """None leaves the choice to the types of the weights."""
    moments: Moments
    use_muon: bool | str | None
    bounds: tuple[float, float]
    matrices: Matrices

    def form(self) -> tuple[object, ...]:
        """Returns the settings that cannot change without building a new engine."""
        keys = tuple(map(moment_keys, self.rules))
        storage = self.average is None, self.master, self.moments
        return keys, *storage, self.use_muon, self.bounds, self.matrices

    def outdated(self) -> "Settings":
        """Returns a copy that equals no real settings, so that they are all sent again."""
        return self._replace(maximize=None)  # type: ignore[arg-type]

    def describe(self, index: int, params: Iterable[Tensor] = ()) -> list[Group]:
        """The library's groups, still without tensors."""
        has_fp16 = (param.dtype in (torch.float16, torch.complex32) for param in params)
        master = self.master or ("float32" if any(has_fp16) else "remainder")
        lower, upper = self.bounds
        return [
            Group(
                name,
                rule,
                schedule=_CONSTANT,
                lower_bound=lower,
                upper_bound=upper,
                master=master,
                moments=self.moments,
                average=self.average,
            )
            for name, rule in zip(self.names(index), self.rules, strict=True)
        ]

    def names(self, index: int) -> list[str]:
        return [f"group{index}", f"group{index}.adamw"][: len(self.rules)]


def identity_of(group: ParamGroup) -> tuple[object, ...]:
    """Equal for groups whose settings are the same objects, as those from the defaults are."""
    settings = group | _NO_SETTINGS
    return *settings, *map(id, settings.values())


def moment_keys(rule: Rule) -> dict[str, str]:
    """A rule's arrays, by their keys in PyTorch's state."""
    if isinstance(rule, Adam | Lamb | Soap):
        keys = {"exp_avg": "first_moment", "exp_avg_sq": "second_moment"}
        if getattr(rule, "amsgrad", False):
            keys["max_exp_avg_sq"] = "max_second_moment"
        return keys
    if isinstance(rule, ScheduleFree):
        return {
            "z": "z",
            "exp_avg_sq": "second_moment",
            "lr_max": "largest_rate",
            "weight_sum": "weight_sum",
            "last_beta1": "last_beta1",
        }
    if isinstance(rule, Lion):
        return {"exp_avg": "first_moment"}
    has_none = isinstance(rule, Sgd) and rule.momentum == 0
    return {} if has_none else {"momentum_buffer": "first_moment"}


def rate_between_steps(group: ParamGroup) -> float:
    """Returns the group's `lr`, or 0 if it is out of range. A schedule may end below 0, which is an
    error only if another step follows."""
    lr = float(group["lr"])
    return lr if 0 <= lr < math.inf else 0.0


def bounds_of(group: ParamGroup) -> tuple[float, float]:
    lower, upper = group.get("lower_bound"), group.get("upper_bound")
    try:
        return -math.inf if lower is None else float(lower), math.inf if upper is None else float(
            upper
        )
    except (RuntimeError, TypeError, ValueError):
        raise Error(
            "a group's lower_bound and upper_bound must be numbers; for a bound on each cell, call "
            "the optimizer's set_limits"
        ) from None


def matrices_of(group: ParamGroup) -> Matrices:
    matrices: Matrices = group.get("matrices") or "automatic"
    if matrices not in get_args(Matrices):
        raise Error(f'matrices is {matrices!r}, expected "stack", "filter" or "stack_last"')
    return matrices


def master_of(master_weights: Any) -> Master | None:
    if master_weights is None or isinstance(master_weights, str):
        return master_weights  # type: ignore[return-value]  # the library checks it
    return "float32" if master_weights else "none"


def average_of(average: object) -> Average | None:
    """Accepts an Average, or the dictionary that stands for one in a `state_dict`."""
    if average is None or isinstance(average, Average):
        return average
    if isinstance(average, Mapping) and average.keys() <= {"decay", "warmup"}:
        return Average(**average)
    raise Error(f"average is {average!r}, expected a fusestep.Average or None")


def flag(name: str, value: Any) -> bool:
    """Checks a boolean argument. Apex orders its arguments differently from PyTorch, so a tuple or
    a rate may be passed here by mistake."""
    if value is True or value is False:
        return bool(value)
    if isinstance(value, tuple | list | str) or (isinstance(value, float) and value not in (0, 1)):
        raise Error(f"{name} is {value!r}, expected True or False; give the arguments by keyword")
    return bool(value)


def require(group: ParamGroup, key: str, only: bool, rule: str) -> None:
    """Raises if the group sets a PyTorch option to a value that this rule does not support."""
    if group.get(key) is not None and bool(group[key]) != only:
        raise Error(f"{key} is {group[key]!r}, expected {only}: {rule} has no other form")


def refuse_differentiable() -> None:
    raise Error("every step here is fused, and `fused` does not support `differentiable`")


def check_keywords(foreach: object, fused: object, differentiable: object) -> None:
    """`foreach` and `fused` choose among PyTorch's kernels, and so change nothing here."""
    if differentiable:
        refuse_differentiable()
    if foreach and fused:
        raise Error("`fused` and `foreach` cannot be `True` together")


def check_foreach(lr: object, betas: Any) -> None:
    """PyTorch's Adam refuses these, so a script that has them would not move back to it."""
    for name, value in ("lr", lr), ("betas[0]", betas[0]), ("betas[1]", betas[1]):
        if isinstance(value, Tensor):
            raise ValueError(
                f"{name} as a Tensor is not supported for capturable=False and foreach=True; "
                "leave foreach out"
            )


_PYTORCH_NAMES = {
    "lr": "learning rate",
    "eps": "epsilon value",
    "beta1": "beta parameter at index 0",
    "beta2": "beta parameter at index 1",
}


def check_ranges(index: int, settings: Settings, options: dict[str, Any]) -> None:
    """Has the library check the settings. The message starts as PyTorch's, which callers match."""
    for group in settings.describe(index):
        try:
            _native.check_settings(group, options)
        except Error as error:
            found = re.search(r": (\w+) is ", str(error))
            if found is None or not hasattr(group.rule, found[1]):
                raise
            name = _PYTORCH_NAMES.get(found[1], f"{found[1]} value")
            raise Error(f"Invalid {name}: {getattr(group.rule, found[1])} ({error})") from None
