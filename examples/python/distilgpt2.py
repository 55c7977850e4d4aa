# SPDX-License-Identifier: Apache-2.0
"""Fine-tunes distilgpt2 with FusedAdam and with torch.optim.AdamW, and compares the losses.

Needs `transformers`, and downloads the model. The text is Python's own licence.
"""

import argparse
import sys
import sysconfig
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from fusestep.torch import FusedAdam

MakeOptimizer = Callable[[Iterable[torch.Tensor]], torch.optim.Optimizer]


def fine_tune(name: str, batches: torch.Tensor, make_optimizer: MakeOptimizer) -> list[float]:
    torch.manual_seed(0)  # the same dropout in each run
    model = AutoModelForCausalLM.from_pretrained(name).train()
    optimizer = make_optimizer(model.parameters())
    losses = []
    for batch in batches:
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--text", type=Path, default=f"{sysconfig.get_path('stdlib')}/LICENSE.txt")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--tokens", type=int, default=32, help="in each batch")
    parser.add_argument(
        "--state", choices=["full", "bfloat16", "int8"], default="full", help="the moments"
    )
    arguments = parser.parse_args()

    needed = arguments.steps * arguments.tokens
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    text = " ".join(arguments.text.read_text().split())
    tokens = tokenizer(text, truncation=True, max_length=needed).input_ids
    if len(tokens) < needed:
        parser.error(f"{arguments.text} has {len(tokens)} tokens, expected {needed}")
    batches = torch.tensor(tokens).view(arguments.steps, 1, arguments.tokens)

    fused = partial(FusedAdam, lr=5e-5, weight_decay=0.01, moments=arguments.state)
    ours = fine_tune(arguments.model, batches, fused)
    adamw = partial(torch.optim.AdamW, lr=5e-5, weight_decay=0.01)
    theirs = fine_tune(arguments.model, batches, adamw)

    print("step  FusedAdam      AdamW")
    for step, (a, b) in enumerate(zip(ours, theirs, strict=True), 1):
        print(f"{step:4} {a:10.5f} {b:10.5f}")
    largest = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
    final = abs(ours[-1] / theirs[-1] - 1)
    print(f"largest difference {largest:.1e}; final losses {final:.3%} apart")
    return 0 if (largest <= 1e-3 if arguments.state == "full" else final <= 0.01) else 1


if __name__ == "__main__":
    sys.exit(main())
