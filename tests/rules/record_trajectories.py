# SPDX-License-Identifier: Apache-2.0
"""Record short fp64 trajectories of other libraries' optimizers for trajectories_test.cpp.

Needs torch, jax, optax, schedulefree and emerging-optimizers. Rewrites trajectories.txt beside
this file. Each line there is a name followed by numbers; the test repeats the cases' settings.
"""

import math
import random
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
import schedulefree
import torch
from emerging_optimizers.soap.soap import SOAP

SHAPES = {"a": (3, 2), "b": (2, 4)}
STEPS = 6

Tensors = dict[str, list[float]]


def draw(generator: random.Random, size: float) -> Tensors:
    """Return multiples of size / 256, which every floating-point type holds exactly."""
    return {
        name: [generator.randint(-255, 255) * size / 256 for _ in range(rows * columns)]
        for name, (rows, columns) in SHAPES.items()
    }


def run_torch(
    start: Tensors,
    gradients: list[Tensors],
    make: Callable[[Any], torch.optim.Optimizer],
    *,
    evaluates: bool = False,
) -> Iterator[Tensors]:
    """Yield the weights after each step of a PyTorch optimizer."""
    weights = {n: torch.tensor(start[n], dtype=torch.float64).view(SHAPES[n]) for n in start}
    optimizer = make(weights.values())
    train = getattr(optimizer, "train", bool)
    for gradient in gradients:
        train()
        for name, weight in weights.items():
            weight.grad = torch.tensor(gradient[name], dtype=torch.float64).view_as(weight)
        optimizer.step()
        if evaluates:
            optimizer.eval()
        yield {name: weight.flatten().tolist() for name, weight in weights.items()}


def run_optax(
    start: Tensors, gradients: list[Tensors], rule: optax.GradientTransformation
) -> Iterator[Tensors]:
    """Yield the weights after each step of an optax rule."""
    weights = {name: jnp.array(values).reshape(SHAPES[name]) for name, values in start.items()}
    state = rule.init(weights)
    for gradient in gradients:
        arrays = {
            name: jnp.array(values).reshape(SHAPES[name]) for name, values in gradient.items()
        }
        updates, state = rule.update(arrays, state, weights)
        weights = optax.apply_updates(weights, updates)
        yield {name: weight.flatten().tolist() for name, weight in weights.items()}


def lines_of(label: str, tensors: Tensors) -> list[str]:
    """Return one line for each tensor."""
    return [f"{label}.{name} {' '.join(map(repr, values))}" for name, values in tensors.items()]


def main() -> None:
    """Write the start, the gradients and each case's weights."""
    jax.config.update("jax_enable_x64", val=True)
    generator = random.Random(1)
    # Far from 0, since the test's tolerance is relative to each weight.
    start = {
        name: [math.copysign(1 + math.floor(abs(x) * 128) / 128, x) for x in values]
        for name, values in draw(generator, 1).items()
    }
    # Gradients that shrink make AMSGrad differ from Adam.
    gradients = [draw(generator, 2.0 ** -(step % 3)) for step in range(STEPS)]
    cosine = optax.cosine_decay_schedule(0.05, decay_steps=4, alpha=0.1)
    phases = [
        optax.linear_schedule(1 / 32, 1 / 16, 1),
        optax.constant_schedule(1 / 16),
        optax.linear_schedule(1 / 16, 1 / 64, 4),
    ]
    stable = optax.join_schedules(phases, [2, 3])
    adam = {"lr": 0.05, "betas": (0.8, 0.7), "eps": 1e-3}
    adamw = partial(torch.optim.AdamW, weight_decay=0.1, **adam)
    sgd = partial(torch.optim.SGD, lr=0.05, momentum=0.8, weight_decay=0.1)
    # optax's Nesterov form corrects for bias, and it reads a matrix as inputs by outputs.
    optax_muon = optax.contrib.muon(
        0.05, beta=0.8, eps=0, weight_decay=0.1, nesterov=False, consistent_rms=0.2
    )
    free = partial(schedulefree.AdamWScheduleFree, weight_decay=0.1, warmup_steps=3, **adam)
    # optax does not multiply Adafactor's decay by the rate.
    adafactor = optax.adafactor(0.05, 3, clipping_threshold=0.9, weight_decay_rate=0.005)
    factored = optax.adafactor(0.05, 2, clipping_threshold=0.9, weight_decay_rate=0.005)
    soap = partial(SOAP, shampoo_beta=0.6, weight_decay=0.1, **adam)
    cases = {
        "adam": run_torch(start, gradients, partial(torch.optim.Adam, **adam)),
        "adam_l2": run_torch(start, gradients, partial(torch.optim.Adam, weight_decay=0.1, **adam)),
        "adamw": run_torch(start, gradients, adamw),
        "amsgrad": run_torch(start, gradients, partial(adamw, amsgrad=True)),
        "sgd": run_torch(start, gradients, partial(sgd, dampening=0.3)),
        "sgd_nesterov": run_torch(start, gradients, partial(sgd, nesterov=True)),
        "muon_torch": run_torch(start, gradients, partial(torch.optim.Muon, lr=0.05, momentum=0.8)),
        "muon": run_optax(start, gradients, optax_muon),
        "lion": run_optax(start, gradients, optax.lion(0.05, 0.6, 0.7, weight_decay=0.1)),
        "lion_cosine": run_optax(start, gradients, optax.lion(cosine, weight_decay=0.1)),
        "lamb": run_optax(start, gradients, optax.lamb(0.05, 0.8, 0.7, 1e-3, weight_decay=0.1)),
        "lamb_masked": run_optax(
            start, gradients, optax.lamb(0.05, weight_decay=0.1, mask={"a": True, "b": False})
        ),
        "ademamix": run_optax(
            start, gradients, optax.contrib.ademamix(0.05, 0.8, 0.7, 0.9, 3, 1e-3, weight_decay=0.1)
        ),
        "lion_stable": run_optax(start, gradients, optax.lion(stable, weight_decay=0.1)),
        "schedule_free": run_torch(start, gradients, free),
        "schedule_free_average": run_torch(start, gradients, free, evaluates=True),
        "schedule_free_powers": run_torch(
            start, gradients, partial(free, r=1.5, weight_lr_power=1)
        ),
        "adafactor": run_optax(start, gradients, adafactor),
        "adafactor_factored": run_optax(start, gradients, factored),
        "soap": run_torch(start, gradients, soap),
        "soap_kl": run_torch(start, gradients, partial(soap, use_kl_shampoo=True)),
    }

    lines = [
        f"# Written by {Path(__file__).name} with torch {torch.__version__},"
        f" optax {optax.__version__}, jax {jax.__version__},"
        f" schedulefree {version('schedulefree')} and"
        f" emerging-optimizers {version('emerging-optimizers')}.",
        *lines_of("start", start),
    ]
    for label, trajectory in {"gradient": iter(gradients), **cases}.items():
        for step, tensors in enumerate(trajectory):
            lines += lines_of(f"{label}.{step}", tensors)
    Path(__file__).with_name("trajectories.txt").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
