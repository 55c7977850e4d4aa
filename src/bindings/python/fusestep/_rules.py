# SPDX-License-Identifier: Apache-2.0
"""The settings of the built-in rules."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ._settings import Rule


# begin generated rules: cmake/RuleBindings.cmake writes them from rules.hpp
@dataclass(frozen=True, kw_only=True)
class Adam(Rule):
    rule_name = "adam"
    lr: float = 1e-3
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0.0
    decoupled_decay: bool = True
    bias_correction: bool = True
    amsgrad: bool = False


@dataclass(frozen=True, kw_only=True)
class Lion(Rule):
    rule_name = "lion"
    lr: float = 1e-4
    beta1: float = 0.9
    beta2: float = 0.99
    weight_decay: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Lamb(Rule):
    rule_name = "lamb"
    lr: float = 1e-3
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-6
    weight_decay: float = 0.0
    bias_correction: bool = True
    norm_of_master: bool = True


@dataclass(frozen=True, kw_only=True)
class Sgd(Rule):
    rule_name = "sgd"
    lr: float = 1e-3
    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False


@dataclass(frozen=True, kw_only=True)
class Muon(Rule):
    rule_name = "muon"
    lr: float = 1e-3
    weight_decay: float = 0.0
    momentum: float = 0.95
    nesterov: bool = True
    ns_a: float = 3.4445
    ns_b: float = -4.775
    ns_c: float = 2.0315
    eps: float = 1e-7
    ns_steps: int = 5
    adjust_lr: Literal["original", "match_rms_adamw", "spectral_unclamped", "none"] = "original"
    ns_schedule: Sequence[tuple[float, float, float]] = ()


__all__ = [
    "Adam",
    "Lamb",
    "Lion",
    "Muon",
    "Sgd",
]
# end generated
