# SPDX-License-Identifier: Apache-2.0
"""The settings of an optimizer. They mirror the C++ structs, and are checked when one is built."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from types import SimpleNamespace
from typing import Any, ClassVar, Literal, Protocol, Self, TypeAlias

# begin generated in_python.declarations: Decay Master Moments Matrices Reduction Transport
Decay: TypeAlias = Literal["constant", "linear", "cosine", "polynomial"]
Master: TypeAlias = Literal["float32", "remainder", "stochastic_rounding", "none"]
Moments: TypeAlias = Literal["full", "int8", "bfloat16"]
Matrices: TypeAlias = Literal["automatic", "stack", "filter", "stack_last"]
Reduction: TypeAlias = Literal["mean", "sum", "already_reduced"]
Transport: TypeAlias = Literal["automatic", "nccl", "tree"]
# end generated


class Array(Protocol):
    """A NumPy array or another DLPack tensor, real or complex, with any strides."""

    def __dlpack_device__(self) -> Any: ...


class MpiCommunicator(Protocol):
    """A communicator of mpi4py."""

    def Get_rank(self) -> int: ...
    def Get_size(self) -> int: ...


class ProcessGroup(Protocol):
    """A process group of `torch.distributed`."""

    def size(self) -> int: ...
    def rank(self) -> int: ...


Communicator: TypeAlias = MpiCommunicator | ProcessGroup


class Rule:
    """The base class of every rule's settings, such as `Adam`. Only the searches have no `lr`."""

    rule_name: ClassVar[str]
    lr: float


# begin generated in_python.declarations: Schedule Average LossScaling Accumulation
@dataclass(frozen=True, kw_only=True)
class Schedule:
    """A factor on the rule's `lr` that changes over time. It has three phases, and follows n,
    the number of steps that the optimizer has applied so far.

    During warm-up the factor is `(n + 1) / warmup_steps`. It is then 1 for `stable_steps`
    steps. Last it decays as `final_factor + (1 - final_factor) * d`, while x goes from 0 to
    1, which it reaches at `total_steps`. d is 1 for constant, `1 - x` for linear, `(1 +
    cos(pi * x)) / 2` for cosine and `(1 - x)^power` for polynomial decay."""

    decay: Decay = "constant"
    warmup_steps: int = 0
    total_steps: int = 0
    """The length of all three phases. Unless the decay is constant, it must exceed the first
    two."""
    final_factor: float = 0.0
    """The factor at the end, in [0, 1]."""
    power: float = 1.0
    """The exponent of polynomial decay, above 0."""
    stable_steps: int = 0


@dataclass(frozen=True, kw_only=True)
class Average:
    """An exponential moving average e of each weight p. It equals the weight until a tensor's
    first update, and after the n-th it becomes `d * e + (1 - d) * p`."""

    decay: float = 0.999
    """The average's decay d, in [0, 1]."""
    warmup: bool = False
    """Limits that decay to (1 + n) / (10 + n) at the n-th update, so early averages move faster."""


@dataclass(frozen=True, kw_only=True)
class LossScaling:
    """Keeps small 16-bit gradients from underflowing. You multiply your loss by the report's
    `loss_scale`, and the optimizer divides the gradients by it."""

    initial: float = 65536.0
    """The loss scale at the start."""
    dynamic: bool = True
    """Turn it off to keep the scale constant."""
    growth: float = 2.0
    """The factor that raises the scale. It is at least 1."""
    backoff: float = 0.5
    """The factor that lowers the scale after an overflow, in (0, 1]."""
    interval: int = 2000
    """The scale grows after this many steps without overflow."""
    hysteresis: int = 1
    """The scale falls after this many overflows since it last grew."""
    floor: float = 5.960464477539063e-8
    """The scale never falls below this. The default is 2^-24."""


@dataclass(frozen=True, kw_only=True)
class Accumulation:
    """Sums the gradients of several calls to `step` into one update. Those calls are called a
    window."""

    calls: int = 1
    """The number of calls in a window."""
    mean: bool = False
    """Divides the sum by the number of calls that the window held."""
    in_gradient_type: bool = False
    """Keeps the sum of 16-bit gradients in 16 bits, not fp32. It cannot change in a live
    optimizer."""


# end generated


@dataclass(frozen=True)
class Sharding:
    """Divides an optimizer's state and work among the ranks of `comm`."""

    comm: Communicator
    """An mpi4py communicator, or a process group of `torch.distributed`."""
    _: KW_ONLY
    # begin generated in_python.members: Sharding
    from_machine: ClassVar[int] = -1
    """A value for `ranks_per_node` that groups the ranks which share a machine's memory."""
    reduction: Reduction = "mean"
    clip_before_reduction: bool = False
    """Clips each rank's own gradient, instead of the reduced one. No tensor may be a piece."""
    ranks_per_node: int = 0
    """If above 0, each run of this many consecutive ranks holds a full replica of the state, and
    shards it among themselves. 0 shards one copy over all ranks."""
    broadcast_weights: bool = True
    """Starts by copying rank 0's weights to the other ranks."""
    transport: Transport = "automatic"
    gpu_aware_mpi: bool | None = None
    """Whether MPI accepts device memory. If not, the tree's messages pass through pinned host
    buffers. By default, FuseStep asks the MPI library."""
    overlap: bool = False
    """Moves gradients and weights while you compute: see `gradients_ready` and
    `wait_for_weights`. Under MPI it needs MPI_THREAD_MULTIPLE."""
    reduce_each_call: bool = False
    """With accumulation, reduces the gradients at every call, and not only at the window's end.
    A rank then stores only its share of the sum, but every call to `step` is collective."""
    # end generated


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
    # begin generated in_python.members: GroupOptions
    schedule: Schedule = field(default_factory=Schedule)
    lower_bound: float = -math.inf
    """Each updated weight is clamped to at least this, before any rounding to 16 bits."""
    upper_bound: float = math.inf
    """Each updated weight is clamped to at most this, before any rounding to 16 bits."""
    master: Master = "float32"
    """How 16-bit weights keep small updates. It cannot change in a live optimizer."""
    moments: Moments = "full"
    """The precision of the rule's moments. It cannot change in a live optimizer."""
    average: Average | None = None
    """Keeps an average of each weight. It cannot be turned on or off once the group is in an
    optimizer."""
    master_follows_weight: bool = True
    """Where a master no longer rounds to its 16-bit weight, a step restarts it from the weight.
    Without this, a step undoes your edits instead. It cannot change in a live optimizer."""
    # end generated
    _tensors: list[SimpleNamespace] = field(default_factory=list, init=False, repr=False)

    def add(
        self,
        name: str,
        weight: Array,
        gradient: Array | None,
        *,
        # begin generated in_python.keywords: TensorOptions
        use_weight_decay: bool = True,
        use_trust_ratio: bool = True,
        piece: Piece | None = None,
        lower_bound: Array | None = None,
        upper_bound: Array | None = None,
        step_factor: Array | None = None,
        matrices: Matrices = "automatic",
        # end generated
    ) -> Self:
        """Adds a tensor, and returns the group.

        The arrays are NumPy arrays or other DLPack tensors. With None for the gradient, the tensor
        has none until `Optimizer.rebind` gives it one. The bounds and `step_factor` have a number
        for each cell, and every step reads their current values. `step_factor` may hold bools.
        """
        arguments = {key: value for key, value in locals().items() if key != "self"}
        self._tensors.append(SimpleNamespace(**arguments))
        return self
