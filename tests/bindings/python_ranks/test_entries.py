# SPDX-License-Identifier: Apache-2.0
"""Entries of each rank's own and in pieces, and sharded models in one file."""

import numpy as np
import pytest
import torch
from conftest import RANK, RANKS, WORLD
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor

import fusestep
from fusestep.torch import FusedAdam


def optimizer_on(comm):
    group = fusestep.Group("all", fusestep.Adam()).add("w", np.zeros(5), None)
    return fusestep.Optimizer([group], sharding=comm and fusestep.Sharding(comm))


def test_a_rank_gets_its_own_entry_and_pieces_load_on_one_process(folder):
    path, optimizer, saver = folder / "entries.h5", optimizer_on(WORLD), fusestep.BackgroundSaver()
    field = np.arange(3.0 * RANKS).reshape(3, RANKS)
    saver.save(
        optimizer,
        path,
        values={"seed": 42 + RANK, "shared": 42 + RANK},
        arrays={"field": field[:, RANK : RANK + 1]},
        per_rank=["seed"],
        pieces={"field": fusestep.Piece(field.shape, offsets=(0, RANK))},
        writers=2,
        hints={"striping_factor": 2},
    )
    saver.wait()
    assert fusestep.load(optimizer, path, per_rank=["seed"]).values == {
        "seed": 42 + RANK,
        "shared": 42 + RANK,
    }

    alone, whole = optimizer_on(None), np.zeros_like(field)
    with pytest.raises(fusestep.Error, match=r'"seed".*2 ranks'):
        fusestep.load(alone, path, per_rank=["seed"])
    result = fusestep.load(alone, path, arrays={"field": whole})
    assert (result.values, result.from_first_rank) == ({"shared": 42}, ["shared"])
    assert (whole == field).all()

    for call in fusestep.save, saver.save, fusestep.load, fusestep.export_weights:
        with pytest.raises((fusestep.Error, TypeError), match="unknown"):
            call({"only": optimizer}, path, **({"unknown": 1} if RANK == 1 else {}))


def test_a_models_buffers_stay_rank_0s(folder):
    model, own = nn.BatchNorm1d(2), torch.full((2,), RANK)
    optimizer = FusedAdam(model.parameters(), comm=WORLD)
    model.running_mean.fill_(RANK + 1)
    optimizer.save(folder / "buffers.h5", model=model, arrays={"own": own})
    optimizer.load(folder / "buffers.h5", model=model, arrays={"own": own.fill_(9)})
    assert (model.running_mean.tolist(), own.tolist()) == ([1, 1], [RANK, RANK])


@pytest.mark.parametrize(("columns", "cut"), [(5, 1), (2, 1)])
def test_a_block_one_cell_wide_rounds_as_one_process_does(columns, cut):
    def train(own, **keywords):
        weight = np.ones((6, columns), np.float32, order="F")[:, own]
        gradient = np.asfortranarray(np.arange(6.0 * columns).reshape(6, -1) / 7, np.float32)
        group = fusestep.Group("all", fusestep.Adam(lr=0.1), moments="bfloat16")
        piece = fusestep.Piece((6, columns), offsets=(0, own.start)) if keywords else None
        group.add("w", weight, gradient[:, own], piece=piece)
        optimizer = fusestep.Optimizer([group], **keywords)
        for _ in range(5):
            optimizer.step()
        return weight

    own = slice(cut, columns) if RANK else slice(0, cut)
    whole = train(slice(0, columns))
    assert (train(own, sharding=fusestep.Sharding(WORLD)) == whole[:, own]).all()


def test_frozen_dtensors_are_saved_whole(folder, mesh):
    def build(seed, axis):
        torch.manual_seed(seed)
        model = nn.Linear(3, 5)
        if axis is not None:
            model.weight = nn.Parameter(distribute_tensor(model.weight.data, mesh, [Shard(axis)]))
        model.weight.requires_grad_(False)
        return model, FusedAdam([model.bias], comm=None if axis is None else WORLD)

    model, optimizer = build(0, 0)
    optimizer.save(folder / "frozen.h5", model=model)
    for axis in 1, None:
        model, optimizer = build(1, axis)
        optimizer.load(folder / "frozen.h5", model=model)
        weight = model.weight if axis is None else model.weight.full_tensor()
        assert torch.equal(weight, build(0, None)[0].weight)
