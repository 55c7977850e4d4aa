# SPDX-License-Identifier: Apache-2.0
"""The settings of the built-in rules."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from ._settings import Rule

# begin generated in_python.rules
RateAdjustment: TypeAlias = Literal["original", "match_rms_adamw", "spectral_unclamped", "none"]
Products: TypeAlias = Literal["automatic", "full", "bfloat16"]


@dataclass(frozen=True, kw_only=True)
class Adam(Rule):
    """The settings of Adam. By default its weight decay is decoupled, as in AdamW."""

    rule_name = "adam"
    lr: float = 0.001
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0.0
    decoupled_decay: bool = True
    """Decays the weight directly, as AdamW does. Without this, the decay is added to the
    gradient (L2)."""
    bias_correction: bool = True
    amsgrad: bool = False
    """Uses the running maximum of the second moment. It cannot change in a live optimizer."""


@dataclass(frozen=True, kw_only=True)
class Broyden(Rule):
    """The settings of self-scaled Broyden, which searches as L-BFGS does but keeps a dense
    inverse Hessian. For N weights that takes 4 N^2 bytes."""

    rule_name = "broyden"
    tolerance: float = 1e-8
    """The search has converged when the projected gradient's norm has fallen to this share of
    the first, and the step to the square root of this share of the longest."""
    max_evaluations: int = 0
    """The search stops after so many evaluations of one objective. 0 sets no limit."""


@dataclass(frozen=True, kw_only=True)
class Lamb(Rule):
    """The settings of LAMB, which scales Adam's update by a trust ratio for each tensor."""

    rule_name = "lamb"
    lr: float = 0.001
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-6
    weight_decay: float = 0.0
    bias_correction: bool = True
    norm_of_master: bool = True
    """For 16-bit weights, takes the trust ratio from the master's norm, not the weight's."""


@dataclass(frozen=True, kw_only=True)
class Lbfgs(Rule):
    """The settings of L-BFGS, for a loss that is the same function at every step. Each step
    needs the loss, and sets the next point of a line search."""

    rule_name = "lbfgs"
    history_size: int = 10
    """The number of pairs of a step and its change of the gradient that it keeps. It cannot
    change in a live optimizer."""
    narrow_history: bool = False
    """Keeps the pairs of fp64 weights in fp32. It cannot change in a live optimizer."""
    tolerance: float = 1e-8
    """The search has converged when the projected gradient's norm has fallen to this share of
    the first, and the step to the square root of this share of the longest."""
    max_evaluations: int = 0
    """The search stops after so many evaluations of one objective. 0 sets no limit."""


@dataclass(frozen=True, kw_only=True)
class Lion(Rule):
    """The settings of Lion, which moves each weight by the sign of its momentum."""

    rule_name = "lion"
    lr: float = 0.0001
    beta1: float = 0.9
    beta2: float = 0.99
    weight_decay: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Muon(Rule):
    """The settings of Muon, which orthogonalises each matrix's update. It needs Kokkos Kernels."""

    rule_name = "muon"
    lr: float = 0.001
    weight_decay: float = 0.0
    momentum: float = 0.95
    """The share of the moment that each step keeps, in [0, 1)."""
    nesterov: bool = True
    ns_a: float = 3.4445
    """The first of the three coefficients of the Newton-Schulz iteration."""
    ns_b: float = -4.775
    ns_c: float = 2.0315
    eps: float = 1e-7
    """A matrix is divided by its norm, or by this if that is larger. It must be above 0."""
    ns_steps: int = 5
    """The number of iterations, below 100. A captured graph keeps the number that it had."""
    adjust_lr: RateAdjustment = "original"
    """Chooses a factor on the learning rate that depends on the matrix's shape."""
    ns_schedule: Sequence[tuple[float, float, float]] = ()
    """The three coefficients for each iteration. Three zeros stand for ns_a, ns_b and ns_c."""
    products: Products = "automatic"
    """The precision of the matrix products. A captured graph keeps the one that it had."""


@dataclass(frozen=True, kw_only=True)
class ScheduleFree(Rule):
    """The settings of schedule-free AdamW, whose learning rate needs no decay. Evaluate it with
    the weights that `swap_averages` gives."""

    rule_name = "schedule_free"
    lr: float = 0.0025
    beta1: float = 0.9
    """The share of the average in the weights at which gradients are taken, in (0, 1)."""
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0.0
    warmup_steps: int = 0
    """The rate rises linearly over so many updates of a tensor."""
    r: float = 0.0
    """In the average, update t is weighted by t to this power."""
    weight_lr_power: float = 2.0
    """It is also weighted by the largest rate so far, to this power."""


@dataclass(frozen=True, kw_only=True)
class Sgd(Rule):
    """The settings of stochastic gradient descent with momentum, as in PyTorch."""

    rule_name = "sgd"
    lr: float = 0.001
    momentum: float = 0.0
    """The share of the moment that each step keeps, in [0, 1]."""
    dampening: float = 0.0
    """The share of the gradient that is left out of the moment, in [0, 1]."""
    weight_decay: float = 0.0
    nesterov: bool = False


@dataclass(frozen=True, kw_only=True)
class Soap(Rule):
    """The settings of SOAP, which runs Adam in bases that it learns for each matrix. Vectors
    take Adam's step. It needs Kokkos Kernels and LAPACK."""

    rule_name = "soap"
    lr: float = 0.003
    beta1: float = 0.95
    beta2: float = 0.95
    eps: float = 1e-8
    weight_decay: float = 0.0
    shampoo_beta: float = 0.95
    """The share of the factors that each step keeps, in [0, 1). The bases are their
    eigenvectors."""
    precondition_frequency: int = 10
    """The bases are renewed at a tensor's first update, and at each multiple of this."""
    max_block_size: int = 1024
    """A matrix with a longer side is cut into blocks, each with its own bases. It cannot change
    in a live optimizer."""
    kl: bool = False
    """Uses the KL form, in which each factor sees the gradient divided by the other. It cannot
    change in a live optimizer."""
    bias_correction: bool = True


__all__ = ["Adam", "Broyden", "Lamb", "Lbfgs", "Lion", "Muon", "ScheduleFree", "Sgd", "Soap"]
# end generated
