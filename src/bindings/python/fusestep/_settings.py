# SPDX-License-Identifier: Apache-2.0
"""The settings of an optimizer. They mirror the C++ structs, and are checked when one is built."""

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
    """A communicator of mpi4py."""

    def Get_size(self) -> int: ...


class ProcessGroup(Protocol):
    """A process group of `torch.distributed`."""

    def size(self) -> int: ...
    def rank(self) -> int: ...


Communicator: TypeAlias = MpiCommunicator | ProcessGroup


class Rule:
    """The base class of every rule's settings, such as `Adam`."""

    rule_name: ClassVar[str]
    lr: float


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """A factor on a rule's `lr` that follows the number of steps applied.

    It rises to 1 during `warmup_steps`, and stays there for `stable_steps`. It then falls along the
    curve `decay`, and reaches `final_factor` at `total_steps`.
    """

    decay: Literal["constant", "linear", "cosine", "polynomial"] = "constant"
    warmup_steps: int = 0
    total_steps: int = 0
    final_factor: float = 0.0
    power: float = 1.0
    """The exponent of polynomial decay."""
    stable_steps: int = 0


@dataclass(frozen=True, kw_only=True)
class Average:
    """An exponential moving average of each weight."""

    decay: float = 0.999
    warmup: bool = False
    """Limits the decay to (1 + n) / (10 + n) at a tensor's n-th update."""


@dataclass(frozen=True, kw_only=True)
class LossScaling:
    """Keeps small 16-bit gradients from underflowing.

    You multiply your loss by `Report.loss_scale`, and the optimizer divides the gradients by it. A
    dynamic scale is multiplied by `growth` after `interval` steps without overflow. It is
    multiplied by `backoff` after `hysteresis` overflows, but never falls below `floor`.
    """

    initial: float = 65536.0
    dynamic: bool = True
    growth: float = 2.0
    backoff: float = 0.5
    interval: int = 2000
    hysteresis: int = 1
    floor: float = 2.0**-24


@dataclass(frozen=True, kw_only=True)
class Accumulation:
    """Sums the gradients of several calls to `step` into one update. Those calls are a window."""

    calls: int = 1
    mean: bool = False
    """Divide the sum by the number of calls in the window."""
    in_gradient_type: bool = False
    """Keep the sum of 16-bit gradients in 16 bits, not fp32."""


@dataclass(frozen=True)
class Sharding:
    """Divides an optimizer's state and work among the ranks of `comm`."""

    from_machine: ClassVar[int] = -1
    """A value for `ranks_per_node` that groups the ranks which share a machine's memory."""

    comm: Communicator
    """An mpi4py communicator, or a process group of `torch.distributed`."""
    _: KW_ONLY
    reduction: Literal["mean", "sum", "already_reduced"] = "mean"
    clip_before_reduction: bool = False
    """Clip each rank's own gradient, instead of the reduced one."""
    ranks_per_node: int = 0
    """How many consecutive ranks share one replica of the state. 0 means all ranks."""
    broadcast_weights: bool = True
    """Start by copying rank 0's weights to the other ranks."""
    transport: Literal["automatic", "nccl", "tree"] = "automatic"
    """On GPUs, "automatic" takes NCCL's collectives, or those of the process group."""
    gpu_aware_mpi: bool | None = None
    """Whether MPI accepts device memory. With None, FuseStep asks the MPI library."""
    overlap: bool = False
    """Move gradients and weights while you compute: see `Optimizer.gradients_ready`."""
    reduce_each_call: bool = False
    """With accumulation, reduce the gradients at every call, and not only at the window's end."""


@dataclass(frozen=True)
class Piece:
    """This rank's block of a tensor that you have divided among ranks."""

    global_shape: Sequence[int]
    offset: int = 0
    """The global index of the block's first row, if only the first axis is divided."""
    offsets: Sequence[int] = ()
    """The global index of the block's first element on each axis. Give this or `offset`."""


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
    """How 16-bit weights keep updates that are too small for 16 bits."""
    moments: Moments = "full"
    """The precision in which the rule's moments are stored."""
    average: Average | None = None
    master_follows_weight: bool = True
    """With False, a step undoes your edits of 16-bit weights."""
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
        """Adds a tensor, and returns the group.

        The arrays are NumPy arrays or other DLPack tensors. With None for the gradient, the tensor
        has none until `Optimizer.rebind` gives it one. The bounds and `step_factor` have a number
        for each cell, and every step reads their current values. `step_factor` may hold bools.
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
