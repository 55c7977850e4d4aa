# SPDX-License-Identifier: Apache-2.0
"""Times FuseStep's Python interface beside PyTorch, DeepSpeed and optax."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from importlib import metadata
from pathlib import Path

import chart
import contenders as them
import muon
import torch
from models import CLIP, DECAY, GPT2_SMALL, SMALL_NETWORK, parameters
from race import Contender, Race, Row

from fusestep.torch import FusedAdam, FusedLion

WORK = [
    "adamw",
    "clipped",
    "bf16",
    "recipe",
    "8-bit",
    "lion",
    "lamb",
    "muon",
    "soap",
    "lbfgs",
    "broyden",
    "evaluations",
    "small",
    "groups",
    "sharded",
]
adamw = partial(them.of_fusestep, FusedAdam, weight_decay=DECAY)


def with_many_groups(count: int, device: str, race: Race) -> Iterator[Row]:
    """PyTorch's own set-up is quadratic, so it gets its groups without `add_param_group`."""
    models = [parameters([8] * count, device) for _ in "ab"]

    def set_up_ours() -> torch.optim.Optimizer:
        optimizer = FusedAdam([{"params": [param]} for param in models[0]])
        optimizer.step()
        return optimizer

    def set_up_theirs() -> torch.optim.Optimizer:
        optimizer = torch.optim.AdamW(models[1][:1], fused=True)
        optimizer.param_groups += [optimizer.defaults | {"params": [p]} for p in models[1][1:]]
        optimizer.step()
        return optimizer

    ours, theirs = set_up_ours(), set_up_theirs()
    work: dict[str, tuple[Callable[[], object], ...]] = {
        "set-up": (set_up_ours, set_up_theirs),
        "step": (ours.step, theirs.step),
        "state_dict": (ours.state_dict, theirs.state_dict),
    }
    for what, calls in work.items():
        field = [Contender("PyTorch fused", call, list) for call in calls]
        yield from race.compare(f"{count:,} groups, {what}", field)


def on_one_process(work: str, device: str, rounds: int) -> list[Row]:
    """On a GPU, only PyTorch takes part."""
    on_cpu = device == "cpu"
    race = Race.on(device, rounds)
    gpt2 = partial(parameters, GPT2_SMALL, device)
    both = True, False
    if work == "adamw":
        field = [adamw(gpt2()), them.pytorch_adamw(gpt2())]
        field += [them.of_deepspeed("CPUAdam", gpt2())] if on_cpu else []
        return race.run("AdamW", field)
    if work == "clipped":
        field = [them.pytorch_clipped_adamw(gpt2(), clips_in_kernel=form) for form in both]
        return race.run("AdamW, clipped", [adamw(gpt2(), max_grad_norm=CLIP), *field])
    if work == "bf16":
        narrow = partial(gpt2, torch.bfloat16)
        ours = adamw(narrow(), max_grad_norm=CLIP, master_weights="remainder")
        field = [them.pytorch_with_masters(narrow(), clips_in_kernel=form) for form in both]
        rows = race.run("AdamW, bf16 masters, clipped", [ours, *field])
        del ours, field
        ours = adamw(narrow(), max_grad_norm=CLIP, master_weights="remainder", moments="bfloat16")
        peer = them.pytorch_with_masters(narrow(), clips_in_kernel=True)
        peer.name = "PyTorch, fp32 moments"
        return rows + race.run("AdamW, bf16 moments, clipped", [ours, peer])
    if work == "recipe":
        field = [them.fusestep_full_recipe(gpt2()), them.pytorch_full_recipe(gpt2())]
        return race.run("AdamW, clip, average, zero", field)
    if work == "8-bit" and on_cpu:
        field = [them.with_8_bit_moments(name, gpt2()) for name in ("torchao", "bitsandbytes")]
        # Each library's codes round the first step's moments in their own way.
        return race.run("AdamW, 8-bit moments", [adamw(gpt2(), moments="int8"), *field], apart=0.15)
    if work == "muon":
        return muon.rows(device, race)
    if work == "soap":
        import soap

        return list(soap.rows(device, race))
    if work in ("lbfgs", "broyden") and on_cpu:
        import searches

        return list((searches.lbfgs_rows if work == "lbfgs" else searches.broyden_rows)(rounds))
    if work == "evaluations" and on_cpu:
        import evaluations

        print(*evaluations.lines(), sep="\n", flush=True)
    if work == "small":
        small = partial(parameters, SMALL_NETWORK, device)
        field = [adamw(small()), them.pytorch_adamw(small())]
        rows = race.run("AdamW, 20 small tensors", field, 500)
        field = [adamw(small(), reads_state=True), them.pytorch_adamw(small(), reads_state=True)]
        return rows + race.run("20 tensors, reading the state", field, 500)
    if work == "groups":
        return [row for count in (1000, 10_000) for row in with_many_groups(count, device, race)]
    if work == "lion" and on_cpu:
        ours = them.of_fusestep(FusedLion, gpt2(), weight_decay=DECAY)
        field = [them.of_optax("lion", gpt2()), them.of_deepspeed("CPULion", gpt2())]
        return race.run("Lion", [ours, *field])
    if work == "lamb" and on_cpu:
        return race.run("LAMB", [them.fusestep_lamb(gpt2()), them.of_optax("lamb", gpt2())])
    return []


def as_one_of_two_ranks(folder: Path, rounds: int) -> None:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    store = f"file://{folder}/store"
    torch.distributed.init_process_group("gloo", store, rank=world.rank, world_size=world.size)
    gpt2 = partial(parameters, GPT2_SMALL, "cpu", seed=1 + world.rank)
    field = [adamw(gpt2(), comm=world), them.pytorch_zero(gpt2())]
    (row,) = Race(rounds, world.barrier).run("AdamW on 2 ranks", field)
    if world.rank == 0:
        (folder / "row.json").write_text(json.dumps(asdict(row)))
    torch.distributed.destroy_process_group()


def on_two_ranks(rounds: int) -> Row:
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder:
        script = [sys.executable, str(Path(__file__).parent), f"--rounds={rounds}"]
        command = ["mpiexec", "-n", "2", *script, f"--rank-folder={folder}"]
        subprocess.run(command, env=environment, check=True)
        return Row(**json.loads(Path(folder, "row.json").read_text()))


def all_rows(arguments: argparse.Namespace) -> Iterator[Row]:
    for work in arguments.only:
        if work != "sharded":
            yield from on_one_process(work, arguments.device, arguments.rounds)
        elif arguments.device == "cpu":
            yield on_two_ranks(arguments.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/dev peers", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORK, default=WORK)
    parser.add_argument("--rounds", type=int, default=15, help="timings of each contender")
    parser.add_argument("--device", default="cpu", help="cuda needs a GPU build")
    parser.add_argument("--json", type=Path, help="also write the table to this file")
    parser.add_argument("--chart", type=Path, help="draw it in this SVG file")
    parser.add_argument("--rank-folder", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rounds < 2:
        parser.error(f"--rounds is {arguments.rounds}, expected at least 2")
    if arguments.rank_folder:
        as_one_of_two_ranks(arguments.rank_folder, arguments.rounds)
        return

    on_cpu = arguments.device == "cpu"
    cpu = f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"
    machine = (
        cpu
        if on_cpu
        else torch.get_device_module(arguments.device).get_device_name(arguments.device)
    )
    peers = ["torch", *["deepspeed", "optax", "jax", "torchao", "bitsandbytes"] * on_cpu]
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in peers)
    print(f"{machine}; {versions}\n\n{'work':38}ours  {'against':28}its time  speed-up (quartiles)")
    rows = []
    for row in all_rows(arguments):
        print(row, flush=True)
        rows.append(row)
    if arguments.json:
        table = {"machine": machine, "versions": versions, "rows": list(map(asdict, rows))}
        arguments.json.write_text(json.dumps(table, indent=2) + "\n")
    if arguments.chart:
        chart.draw(rows, machine, arguments.chart)


if __name__ == "__main__":
    main()
