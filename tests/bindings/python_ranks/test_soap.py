# SPDX-License-Identifier: Apache-2.0
"""FusedSOAP on two ranks, which share the blocks of a large matrix."""

import copy

import pytest
import torch
from conftest import WORLD
from devices import DEVICE

import fusestep
from fusestep.torch import FusedSOAP


@pytest.mark.skipif("LAPACK: yes" not in fusestep.build_info(), reason="no SOAP")
@pytest.mark.parametrize("consolidates", [False, True])
def test_each_rank_holds_half_of_the_blocks_and_resumes(consolidates):
    def make(weights, comm):
        params = [torch.nn.Parameter(weight.detach().clone()) for weight in weights]
        return params, FusedSOAP(params, precondition_frequency=2, max_block_size=64, comm=comm)

    def train(params, optimizer, seed):
        for param in params:
            generator = torch.Generator().manual_seed(seed)
            param.grad = torch.randn(param.shape, generator=generator).to(DEVICE)
        optimizer.step()

    start = [torch.zeros(shape, device=DEVICE) for shape in ((256, 128), (5, 3), (9,))]
    alone, shared = make(start, None), make(start, WORLD)
    train(*alone, 0)
    train(*shared, 0)
    whole = alone[1].state[alone[0][0]]["row_basis"]
    assert 2 * shared[1].state[shared[0][0]]["row_basis"].numel() == whole.numel()
    assert torch.equal(shared[1].read_state(shared[0][0], "row_basis"), whole)

    if consolidates:
        shared[1].consolidate_state_dict(to=None)
    resumed = make(shared[0], WORLD)
    resumed[1].load_state_dict(copy.deepcopy(shared[1].state_dict()))
    for seed in 1, 2:
        train(*alone, seed)
        train(*resumed, seed)
    assert all(map(torch.equal, alone[0], resumed[0]))
