# SPDX-License-Identifier: Apache-2.0
"""L-BFGS and Broyden on two ranks, each with its own part of the loss."""

import numpy as np
import pytest
import torch
from conftest import RANK, WORLD
from devices import DEVICE

import fusestep
from fusestep.torch import FusedBroyden, FusedLBFGS


@pytest.mark.parametrize("kind", [FusedLBFGS, FusedBroyden])
def test_the_ranks_minimise_their_mean_and_share_an_error(kind):
    param = torch.nn.Parameter(torch.full((300,), 5.0 + RANK, dtype=torch.float64, device=DEVICE))
    optimizer, calls = kind([param], max_iter=2, comm=WORLD), []

    def closure():
        calls.append(None)
        if len(calls) == 2 and RANK == 1:
            raise ValueError("no data")
        optimizer.zero_grad()
        loss = (param - 2 * RANK).cosh().sum()
        loss.backward()
        return loss

    with pytest.raises((ValueError, fusestep.Error), match="no data"):
        optimizer.step(closure)
    assert param.tolist() == [5] * 300
    for _ in range(10):
        optimizer.step(closure)
        optimizer.load_state_dict(WORLD.bcast(optimizer.state_dict()))
    assert param.tolist() == pytest.approx([1] * 300)


def test_a_bad_loss_after_the_end_waits_for_nobody():
    group = fusestep.Group("x", fusestep.Lbfgs()).add("x", np.ones(2), np.zeros(2))
    optimizer = fusestep.Optimizer([group], sharding=fusestep.Sharding(WORLD))
    optimizer.step(loss=1)
    assert optimizer.report().stop_reason == "converged"
    if RANK == 1:
        with pytest.raises(TypeError):
            optimizer.step(loss=np.ones(2))
    WORLD.barrier()
