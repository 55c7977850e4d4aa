# SPDX-License-Identifier: Apache-2.0
"""Descriptions of an optimizer. They mirror the C++ structs, and are checked when one is built."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from types import SimpleNamespace
from typing import Any, ClassVar, Literal, Protocol, Self, TypeAlias

Master: TypeAlias = Literal["float32", "remainder", "stochastic_rounding", "none"]
Moments: TypeAlias = Literal["full", "int8", "bfloat16"]
State: TypeAlias = Literal[
    "first_moment", "second_moment", "max_second_moment", "master", "average"
]


class Array(Protocol):
    """A NumPy array or another DLPack tensor, real or complex, with any strides."""

    def __dlpack_device__(self) -> Any: ...


class MpiCommunicator(Protocol):
    """As mpi4py has it."""

    def Get_size(self) -> int: ...


class ProcessGroup(Protocol):
    """As `torch.distributed` has it."""

    def size(self) -> int: ...
    def rank(self) -> int: ...


Communicator: TypeAlias = MpiCommunicator | ProcessGroup


class Rule:
    """The base of every rule's settings."""

    rule_name: ClassVar[str]
    lr: float


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """A factor on a rule's `lr`, from the number of steps applied."""

    decay: Literal["constant", "linear", "cosine", "polynomial"] = "constant"
    warmup_steps: int = 0
    total_steps: int = 0
    final_factor: float = 0.0
    power: float = 1.0
    stable_steps: int = 0


@dataclass(frozen=True, kw_only=True)
class Average:
    """An exponential moving average of each weight."""

    decay: float = 0.999
    warmup: bool = False


@dataclass(frozen=True, kw_only=True)
class LossScaling:
    """The caller multiplies its loss by the scale; the optimizer divides it out."""

    initial: float = 65536.0
    dynamic: bool = True
    growth: float = 2.0
    backoff: float = 0.5
    interval: int = 2000
    hysteresis: int = 1
    floor: float = 2.0**-24


@dataclass(frozen=True, kw_only=True)
class Accumulation:
    """The gradients of so many calls to `step` make one update."""

    calls: int = 1
    mean: bool = False
    in_gradient_type: bool = False


@dataclass(frozen=True)
class Sharding:
    """Divides an optimizer's state and work among the ranks of `comm`."""

    from_machine: ClassVar[int] = -1
    """For `ranks_per_node`: the ranks that share a machine's memory."""

    comm: Communicator
    _: KW_ONLY
    reduction: Literal["mean", "sum", "already_reduced"] = "mean"
    clip_before_reduction: bool = False
    ranks_per_node: int = 0
    hierarchical: bool = False
    broadcast_weights: bool = True
    transport: Literal["automatic", "pairwise", "collectives", "nccl"] = "automatic"
    gpu_aware_mpi: bool | None = None
    overlap: bool = False
    """See `Optimizer.gradients_ready` and `wait_for_weights`."""
    reduce_each_call: bool = False


@dataclass(frozen=True)
class Piece:
    """This rank's block of a tensor that the caller has divided among ranks."""

    global_shape: Sequence[int]
    offset: int = 0
    """Of its first row, if only the first axis is divided."""
    offsets: Sequence[int] = ()
    """In place of `offset`: the global index of its first element, on each axis."""


@dataclass(eq=False)
class Group:
    """Named tensors that share one rule. An optimizer copies the description, never the arrays."""

    name: str
    rule: Rule
    _: KW_ONLY
    schedule: Schedule = field(default_factory=Schedule)
    lower_bound: float = -math.inf
    upper_bound: float = math.inf
    master: Master = "float32"
    moments: Moments = "full"
    average: Average | None = None
    master_follows_weight: bool = False
    _tensors: list[SimpleNamespace] = field(default_factory=list, init=False, repr=False)

    def add(
        self,
        name: str,
        weight: Array,
        gradient: Array | None,
        *,
        use_weight_decay: bool = True,
        use_trust_ratio: bool = True,
        piece: Piece | None = None,
        lower_bound: Array | None = None,
        upper_bound: Array | None = None,
        step_factor: Array | None = None,
    ) -> Self:
        """With None for the gradient, the tensor has none until `rebind` gives it one.

        The bounds and the factor have a number for each cell, which every step reads anew.
        """
        tensor = SimpleNamespace(
            name=name,
            weight=weight,
            gradient=gradient,
            use_weight_decay=use_weight_decay,
            use_trust_ratio=use_trust_ratio,
            piece=piece,
            lower_bound=lower_bound,
            upper_bound=upper_bound,
            step_factor=step_factor,
        )
        self._tensors.append(tensor)
        return self
