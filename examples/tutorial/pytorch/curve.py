# SPDX-License-Identifier: Apache-2.0
"""The problem of docs/tutorial-pytorch.md: a small network learns a sine curve."""

import torch

x = torch.linspace(-3, 3, 840).unsqueeze(1)  # up to eight ranks get equal shares


def make_model() -> torch.nn.Module:
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(1, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))


def loss_of(model: torch.nn.Module, rank: int = 0, ranks: int = 1) -> torch.Tensor:
    """The mean squared error over this rank's share of the samples."""
    share = x[rank::ranks]
    return torch.nn.functional.mse_loss(model(share), share.sin())


def print_loss(step: int, model: torch.nn.Module) -> None:
    if step % 10 == 0:
        print(f"step {step}: loss {loss_of(model).item():.3f}")
