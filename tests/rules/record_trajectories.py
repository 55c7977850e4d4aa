# SPDX-License-Identifier: Apache-2.0
"""Record short fp64 trajectories of PyTorch's and optax's optimizers for trajectories_test.cpp.

Needs torch, jax and optax. Rewrites trajectories.txt beside this file. Each line there is a name
followed by numbers; the cases' settings are repeated in the test.
"""

import random
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import torch

SIZES = {"a": 4, "b": 2}
STEPS = 6

Tensors = dict[str, list[float]]


def draw(generator: random.Random, size: float) -> Tensors:
    """Return multiples of size / 256, which every floating-point type holds exactly."""
    return {
        name: [generator.randint(-255, 255) * size / 256 for _ in range(count)]
        for name, count in SIZES.items()
    }


def run_torch(
    start: Tensors, gradients: list[Tensors], *, decay: float, decoupled: bool, amsgrad: bool
) -> Iterator[Tensors]:
    """Yield the weights after each step of torch.optim.Adam or AdamW."""
    weights = {name: torch.tensor(values, dtype=torch.float64) for name, values in start.items()}
    rule = torch.optim.AdamW if decoupled else torch.optim.Adam
    optimizer = rule(
        weights.values(), lr=0.05, betas=(0.8, 0.7), eps=1e-3, weight_decay=decay, amsgrad=amsgrad
    )
    for gradient in gradients:
        for name, weight in weights.items():
            weight.grad = torch.tensor(gradient[name], dtype=torch.float64)
        optimizer.step()
        yield {name: weight.tolist() for name, weight in weights.items()}


def run_optax(
    start: Tensors, gradients: list[Tensors], rule: optax.GradientTransformation
) -> Iterator[Tensors]:
    """Yield the weights after each step of an optax rule."""
    weights = {name: jnp.array(values) for name, values in start.items()}
    state = rule.init(weights)
    for gradient in gradients:
        arrays = {name: jnp.array(values) for name, values in gradient.items()}
        updates, state = rule.update(arrays, state, weights)
        weights = optax.apply_updates(weights, updates)
        yield {name: weight.tolist() for name, weight in weights.items()}


def lines_of(label: str, tensors: Tensors) -> list[str]:
    """Return one line for each tensor."""
    return [f"{label}.{name} {' '.join(map(repr, values))}" for name, values in tensors.items()]


def main() -> None:
    """Write the start, the gradients and each case's weights."""
    jax.config.update("jax_enable_x64", val=True)
    generator = random.Random(1)
    start = draw(generator, 1)
    # Gradients that shrink make AMSGrad differ from Adam.
    gradients = [draw(generator, 2.0 ** -(step % 3)) for step in range(STEPS)]
    cosine = optax.cosine_decay_schedule(0.05, decay_steps=4, alpha=0.1)
    cases = {
        "adam": run_torch(start, gradients, decay=0, decoupled=False, amsgrad=False),
        "adam_l2": run_torch(start, gradients, decay=0.1, decoupled=False, amsgrad=False),
        "adamw": run_torch(start, gradients, decay=0.1, decoupled=True, amsgrad=False),
        "amsgrad": run_torch(start, gradients, decay=0.1, decoupled=True, amsgrad=True),
        "lion": run_optax(start, gradients, optax.lion(0.05, 0.6, 0.7, weight_decay=0.1)),
        "lion_cosine": run_optax(start, gradients, optax.lion(cosine, weight_decay=0.1)),
        "lamb": run_optax(start, gradients, optax.lamb(0.05, 0.8, 0.7, 1e-3, weight_decay=0.1)),
        "lamb_masked": run_optax(
            start, gradients, optax.lamb(0.05, weight_decay=0.1, mask={"a": True, "b": False})
        ),
    }

    lines = [
        f"# Written by {Path(__file__).name} with torch {torch.__version__},"
        f" optax {optax.__version__} and jax {jax.__version__}.",
        *lines_of("start", start),
    ]
    for label, trajectory in {"gradient": iter(gradients), **cases}.items():
        for step, tensors in enumerate(trajectory):
            lines += lines_of(f"{label}.{step}", tensors)
    Path(__file__).with_name("trajectories.txt").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
