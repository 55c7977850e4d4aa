# SPDX-License-Identifier: Apache-2.0
"""The model, the data and the two optimizers that every stack gets."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from fusestep.torch import AdamW

FIRST, LAST = 4, 8
"""A run is stopped after FIRST steps, and then resumed until step LAST."""
BATCH = 12
"""The batch size, summed over all ranks."""

fused = partial(AdamW, lr=0.01, weight_decay=0.1)
adamw = partial(torch.optim.AdamW, lr=0.01, weight_decay=0.1)


@dataclass
class Run:
    make_optimizer: Callable
    folder: Path
    last_step: int
    resumes: bool
    variant: str

    @property
    def steps(self):
        return range(FIRST if self.resumes else 0, self.last_step)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        # The first matrix is large enough for 8-bit moments.
        self.hidden, self.output = torch.nn.Linear(8, 512), torch.nn.Linear(512, 2)

    def forward(self, x, y):
        x = x.to(self.hidden.weight.dtype)
        return {"loss": (self.output(self.hidden(x).tanh()).float() - y).square().mean()}


def new_model():
    torch.manual_seed(0)
    return Model()


def groups_of(model):
    matrices = [param for param in model.parameters() if param.ndim > 1]
    others = [param for param in model.parameters() if param.ndim < 2]
    return [{"params": matrices}, {"params": others, "weight_decay": 0.0}]


def weights_of(model):
    wholes = (getattr(p, "full_tensor", p.clone)() for p in model.parameters())
    return torch.cat([whole.detach().float().flatten() for whole in wholes])


def whole_batch(step):
    source = torch.Generator().manual_seed(step)
    x = torch.randn(BATCH, 8, generator=source)
    return {"x": x, "y": x[:, :2].sin()}


def batch(step):
    """This rank's part."""
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return {key: rows[rank::ranks] for key, rows in whole_batch(step).items()}


def start_process_group():
    if not dist.is_initialized():
        dist.init_process_group("gloo")
