# SPDX-License-Identifier: Apache-2.0
"""Times the sharded step over TCP: against the links, against PyTorch, and with overlap."""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from models import DECAY, GPT2_SMALL, LR, gradients_of, parameters
from mpi4py import MPI
from race import Contender, Race
from torch.distributed.optim import ZeroRedundancyOptimizer

import fusestep
from fusestep.torch import FusedAdam

WORLD = MPI.COMM_WORLD
LINK_BYTES_A_SECOND = 1e9 / 8
SHRINK = 16
WHOLE = [size // SHRINK for size in GPT2_SMALL]
BLOCKS = WHOLE[2:]


def say(text: object) -> None:
    if WORLD.rank == 0:
        print(text, flush=True)


def spread(values: Sequence[float]) -> str:
    low, median, high = statistics.quantiles(values, method="inclusive")
    return f"{median:.2f} ({low:.2f} to {high:.2f})"


def seconds_of(work: Callable[[], object]) -> float:
    WORLD.Barrier()
    start = time.perf_counter()
    work()
    WORLD.Barrier()
    return time.perf_counter() - start


def optimizer_of(sizes: Sequence[int], overlap: bool = False) -> fusestep.Optimizer:
    params = parameters(sizes, "cpu", seed=1 + WORLD.rank)
    group = fusestep.Group("all", fusestep.Adam(lr=LR, weight_decay=DECAY))
    for index, (param, gradient) in enumerate(zip(params, gradients_of(params), strict=True)):
        group.add(str(index), param.detach(), gradient)
    return fusestep.Optimizer([group], sharding=fusestep.Sharding(WORLD, overlap=overlap))


def against_links(rounds: int) -> dict[str, float]:
    """The whole step, update included, against a ring's bytes at the links' nominal rate."""
    optimizer = optimizer_of(WHOLE)
    least = (4 + 4) * sum(WHOLE) * (WORLD.size - 1) / WORLD.size / LINK_BYTES_A_SECOND
    times = [seconds_of(optimizer.step) for _ in range(rounds + 1)][1:]
    measured = statistics.median(times)
    say(f"step {measured * 1e3:.0f} ms: {spread([least / t for t in times])} of the links' rate")
    return {"ranks": WORLD.size, "least": least, "measured": measured}


class Model(torch.nn.Module):
    """A model whose passes cost next to nothing and give each rank different gradients."""

    def __init__(self) -> None:
        super().__init__()
        self.params = torch.nn.ParameterList(parameters(WHOLE, "cpu"))
        self.inputs = gradients_of(parameters(WHOLE, "cpu", seed=1 + WORLD.rank))

    def forward(self) -> torch.Tensor:
        return torch.stack([p @ x for p, x in zip(self.params, self.inputs, strict=True)]).sum()


def training(name: str, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Contender:
    def step() -> None:
        optimizer.zero_grad()
        model().backward()
        optimizer.step()

    return Contender(name, step, lambda: list(model.parameters()))


def against_pytorch(rounds: int) -> None:
    settings: dict[str, Any] = {"lr": LR, "weight_decay": DECAY}
    ddp = torch.nn.parallel.DistributedDataParallel(Model(), gradient_as_bucket_view=True)
    zero = ZeroRedundancyOptimizer(ddp.parameters(), torch.optim.AdamW, fused=True, **settings)
    for name, comm in (("MPI", WORLD), ("a process group", dist.group.WORLD)):
        ours = Model()
        contenders = [
            training("FuseStep", ours, FusedAdam(ours.parameters(), comm=comm, **settings)),
            training("DDP and ZeRO on gloo", ddp, zero),
        ]
        race = Race(rounds, WORLD.Barrier)
        # The peer's weights equal ours only at the start of the first race, so only that race
        # compares results.
        say(*(race.run if comm is WORLD else race.compare)(f"over {name}", contenders))


def hidden_by_overlap(name: str, sizes: Sequence[int], rounds: int) -> None:
    """The passes sleep, as a host does while its GPU computes. A third of their time is forward."""
    plain, overlapping = optimizer_of(sizes), optimizer_of(sizes, overlap=True)
    exchange = WORLD.bcast(statistics.median(seconds_of(plain.step) for _ in range(5)))
    layers = [(str(index), exchange / 3 * size / sum(sizes)) for index, size in enumerate(sizes)]

    def iterate(optimizer: fusestep.Optimizer | None) -> None:
        """Times from the start of one backward pass to the start of the next."""
        late = 0.0  # a sleep takes a little longer than asked, and the next one makes up for it

        def compute(seconds: float) -> None:
            nonlocal late
            start = time.perf_counter()
            if seconds > late:
                time.sleep(seconds - late)
            late += time.perf_counter() - start - seconds

        for tensor, seconds in reversed(layers):
            compute(2 * seconds)
            if optimizer:
                optimizer.gradients_ready(tensor)
        if optimizer:
            optimizer.step()
        for tensor, seconds in layers:
            if optimizer:
                optimizer.wait_for_weights(tensor)
            compute(seconds)

    hidden = []
    for _ in range(rounds + 1):
        passes = seconds_of(lambda: iterate(None))
        without = seconds_of(lambda: iterate(plain))
        hidden.append((without - seconds_of(lambda: iterate(overlapping))) / (without - passes))
    say(f"{name}, step {exchange * 1e3:.0f} ms: overlap hides {spread(hidden[1:])} of it")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/dev network [--ranks N]", description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--only", choices=["links", "pytorch", "overlap"])
    parser.add_argument("--json", type=Path, help="write the step's time against the links here")
    arguments = parser.parse_args()

    say(f"{WORLD.size} hosts, fp32 AdamW on {sum(WHOLE):,} weights, PyTorch {torch.__version__}")
    if arguments.only in (None, "links"):
        point = against_links(arguments.rounds)
        if arguments.json and WORLD.rank == 0:
            arguments.json.write_text(json.dumps(point))
    if arguments.only in (None, "pytorch"):
        with tempfile.TemporaryDirectory() as folder:
            store = f"file://{WORLD.bcast(folder)}/store"
            dist.init_process_group("gloo", store, rank=WORLD.rank, world_size=WORLD.size)
            against_pytorch(arguments.rounds)
            dist.destroy_process_group()
            WORLD.Barrier()
    if arguments.only in (None, "overlap"):
        hidden_by_overlap("the blocks", BLOCKS, arguments.rounds)
        hidden_by_overlap("with the embeddings", WHOLE, arguments.rounds)


if __name__ == "__main__":
    main()
