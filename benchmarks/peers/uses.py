# SPDX-License-Identifier: Apache-2.0
"""uses.py PROBLEMS: times those of `fusestep-bench --only uses` through NumPy and PyTorch."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import torch
from race import Row, row_of

import fusestep
import fusestep.torch
from fusestep._settings import Master, Moments

Problem = dict[str, Any]
Step = Callable[[], object]

ROUNDS = 7
PLAIN_WEIGHTS = 65_536
RATE, DECAY, TINY_EPS, BOUND, LOSS_SCALE = 1e-6, 0.01, 1e-20, 1.0, 8.0  # as in uses/use.hpp
TYPES = {
    "fp32": torch.float32,
    "fp64": torch.float64,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "uint8": torch.bool,
    "complex64": torch.complex64,
}


def make_arrays(problem: Problem, arena: torch.Tensor) -> list[dict[str, torch.Tensor]]:
    def make(role: str, array: Problem) -> torch.Tensor:
        dtype = TYPES[array["type"]]
        span = 1 + sum((n - 1) * s for n, s in zip(array["shape"], array["strides"], strict=True))
        memory = arena[array["offset"] :][: span * dtype.itemsize].view(dtype)
        if role in ("weight", "gradient"):
            memory.fill_(0.01)
        else:
            memory.fill_(-BOUND if role == "lower_bound" else BOUND)
        # A view of its own, since PyTorch's classes take views of one storage for tied weights.
        return torch.utils.dlpack.from_dlpack(memory).as_strided(array["shape"], array["strides"])

    return [
        {role: make(role, each) for role, each in tensor.items()} for tensor in problem["tensors"]
    ]


def group_options(problem: Problem) -> dict[str, Any]:
    options: dict[str, Any] = {"moments": get_args(Moments)[problem["moments"]]}
    if problem["has_group_bounds"]:
        options |= {"lower_bound": -BOUND, "upper_bound": BOUND}
    if problem["averages"]:
        options["average"] = fusestep.Average()
    return options


def through_numpy(problem: Problem, tensors: list[dict[str, torch.Tensor]]) -> Step | None:
    if tensors[0]["weight"].dtype == torch.bfloat16:
        return None
    settings = {"lr": RATE, "weight_decay": DECAY}
    rules: dict[str, tuple[Any, dict[str, Any]]] = {
        "adamw": (fusestep.Adam, {}),
        "adam_l2": (fusestep.Adam, {"decoupled_decay": False}),
        "amsgrad": (fusestep.Adam, {"amsgrad": True}),
        "tiny_eps": (fusestep.Adam, {"eps": TINY_EPS}),
        "lion": (fusestep.Lion, {}),
        "sgd": (fusestep.Sgd, {"momentum": 0.9}),
        "lamb": (fusestep.Lamb, {}),
        "schedule_free": (fusestep.ScheduleFree, {}),
    }
    rule, more = rules[problem["rule"]]
    group = fusestep.Group("all", rule(**settings, **more), **group_options(problem))
    for index, tensor in enumerate(tensors):
        arrays: dict[str, Any] = {role: array.numpy() for role, array in tensor.items()}
        group.add(str(index), **arrays)
    optimizer = fusestep.Optimizer(
        [group],
        clip_norm=1.0 if problem["clips"] else None,
        loss_scaling=fusestep.LossScaling(initial=LOSS_SCALE) if problem["scales_loss"] else None,
        accumulation=fusestep.Accumulation(calls=problem["calls"]),
    )
    norms, zeroes = problem["takes_norms"], problem["zeroes_gradients"]
    return lambda: optimizer.step(tensor_norms=norms, zero_grad=zeroes)


def through_pytorch(problem: Problem, tensors: list[dict[str, torch.Tensor]]) -> Step | None:
    if problem["calls"] > 1:  # autograd accumulates by itself
        return None
    params = [torch.nn.Parameter(tensor["weight"]) for tensor in tensors]
    for param, tensor in zip(params, tensors, strict=True):
        param.grad = tensor["gradient"]
    options = group_options(problem) | {"lr": RATE, "weight_decay": DECAY}
    if params[0].dtype == torch.bfloat16:
        master = get_args(Master)[problem["master"]]
        options["master_weights"] = master == "float32" or master
    if problem["clips"]:
        options["max_grad_norm"] = 1.0
    if problem["rule"] == "lamb":
        options["lamb_weight_decay"] = options.pop("weight_decay")
    classes: dict[str, tuple[Any, dict[str, Any]]] = {
        "adamw": (fusestep.torch.AdamW, {}),
        "adam_l2": (fusestep.torch.Adam, {}),
        "amsgrad": (fusestep.torch.AdamW, {"amsgrad": True}),
        "tiny_eps": (fusestep.torch.AdamW, {"eps": TINY_EPS}),
        "lion": (fusestep.torch.FusedLion, {}),
        "sgd": (fusestep.torch.FusedSGD, {"momentum": 0.9}),
        "lamb": (fusestep.torch.DistributedFusedLamb, {}),
        "schedule_free": (fusestep.torch.FusedScheduleFreeAdamW, {}),
    }
    kind, more = classes[problem["rule"]]
    optimizer = kind(params, **options, **more)
    for param, tensor in zip(params, tensors, strict=True):
        if limits := {key: tensor[key] for key in tensor.keys() - {"weight", "gradient"}}:
            optimizer.set_limits(param, **limits)
    if problem["scales_loss"]:
        optimizer.set_loss_scale(LOSS_SCALE)

    def step() -> None:
        optimizer.step(tensor_norms=problem["takes_norms"])
        if problem["zeroes_gradients"]:
            optimizer.zero_grad(set_to_none=False)

    return step


def seconds(step: Step, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    return (time.perf_counter() - start) / repeats


def main() -> None:
    problems = [json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines()]
    most = max(problem["weights"] for problem in problems)
    arena = torch.zeros(64 * most + 2**20, dtype=torch.uint8)
    sums, terms = torch.zeros(2 * most), torch.ones(2 * most)
    weight, gradient = torch.zeros(PLAIN_WEIGHTS), torch.ones(PLAIN_WEIGHTS)
    plain = fusestep.Optimizer([fusestep.Group("all", fusestep.Adam()).add("w", weight, gradient)])
    rows: list[Row] = []
    for problem in problems:
        calls = problem["calls"]
        reference: Step
        if problem["is_large"]:
            against, reference, repeats = "its bytes, in torch.add", lambda: sums.add_(terms), 1
            factor = problem["traffic"] / (3 * sums.nbytes)
        else:
            against, reference, repeats = "plain AdamW, in the cache", plain.step, 40
            factor = calls * problem["weights"] / PLAIN_WEIGHTS
        tensors = make_arrays(problem, arena)
        for name, through in ("NumPy", through_numpy), ("PyTorch", through_pytorch):
            if (step := through(problem, tensors)) is None:
                continue
            seconds(step, 2 * calls)
            rounds = [
                (calls * seconds(step, calls * repeats), factor * seconds(reference, repeats))
                for _ in range(ROUNDS)
            ]
            ours, theirs = zip(*rounds, strict=True)
            rows.append(row_of(f"{problem['name']}, {name}".ljust(56), against, ours, theirs))
    for row in sorted(rows, key=lambda row: (row.peer, statistics.median(row.speedup))):
        print(row)


if __name__ == "__main__":
    main()
