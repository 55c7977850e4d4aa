# SPDX-License-Identifier: Apache-2.0
"""A job that shards over a process group, and never starts MPI. This file is also its script."""

import pickle
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from devices import choose_gpu, on_device, process_group
from twins import SHAPES, assert_same, give_gradients, parameters

import fusestep
from fusestep.torch import FusedAdam

RANKS = 3
CUT_SHAPES = [*SHAPES, (100_000,)]
SETTINGS = {"lr": 0.01, "weight_decay": 0.01, "eps": 1e-3}


def step_peer(peer, params, step, ranks=range(RANKS)):
    gradients = []
    for rank in ranks:
        give_gradients(step * RANKS + rank, params)
        gradients.append([param.grad for param in params])
    for param, parts in zip(params, zip(*gradients, strict=True), strict=True):
        param.grad = sum(parts) / len(ranks)
    torch.nn.utils.clip_grad_norm_(params, 1.0)
    peer.step()


def train(rank, comm, ranks, path):
    def build():
        params = parameters(shapes=CUT_SHAPES)
        params[-1].data += rank - ranks[0]  # the first rank's weights count
        return params, FusedAdam(params, max_grad_norm=1.0, comm=comm, **SETTINGS)

    (ours, fused), theirs = build(), parameters(shapes=CUT_SHAPES)
    peer = torch.optim.AdamW(theirs, **SETTINGS)
    for step in range(3):
        give_gradients(step * RANKS + rank, ours)
        fused.step()
        step_peer(peer, theirs, step, ranks)
        assert_same(ours, theirs)
        fused.save(path)
        ours, fused = build()
        fused.load(path)
    return ours, fused


def job(rank, folder):
    saver = fusestep.BackgroundSaver()
    world, pair = dist.group.WORLD, dist.new_group([1, 2])
    if rank > 0:
        train(rank, pair, [1, 2], folder / "pair.h5")
    params, fused = train(rank, world, range(RANKS), folder / "world.h5")

    fused.save(folder / "later.h5", saver=saver, values={"seed": rank}, per_rank="seed")
    assert fused.load(folder / "later.h5", per_rank="seed").values["seed"] == rank
    saver.wait()

    fused.consolidate_state_dict(to=None)
    twin_params, twin = pickle.loads(pickle.dumps((params, fused)))
    for each_params, each in ((params, fused), (twin_params, twin)):
        give_gradients(rank, each_params)
        each.step()
    assert_same(twin_params, params, 0)

    with pytest.raises(fusestep.Error, match=r"disagree.*lr"):
        FusedAdam(parameters(), lr=0.1 * (1 + rank), comm=world)
    with pytest.raises((fusestep.Error, ValueError), match=r"lr|learning rate"):
        FusedAdam(parameters(), lr=-1.0 if rank == 1 else 1.0, comm=world)
    with pytest.raises(fusestep.Error, match="on the host"):
        fusestep.Optimizer([], sharding=fusestep.Sharding(world, transport="nccl"))
    with pytest.raises(fusestep.Error, match="missing"):
        fused.load(folder / "missing.h5")
    assert "mpi4py" not in sys.modules

    # The script ends while weights are on their way, and a bucket that no other rank will start.
    last = FusedAdam(params, comm=world, overlap="weights")
    last.step()
    if rank == 0:
        sum(param.sum() for param in params).backward()
    fused.save(folder / "last.h5", saver=saver)
    return last, saver


def test_a_job_without_mpi_trains_saves_and_resumes(tmp_path):
    jobs = [
        subprocess.Popen([sys.executable, __file__, str(rank), tmp_path]) for rank in range(RANKS)
    ]
    try:
        assert [each.wait(timeout=200) for each in jobs] == [0] * RANKS
    finally:
        for each in jobs:
            each.kill()

    assert (tmp_path / "last.h5").exists()
    ours, theirs = parameters(shapes=CUT_SHAPES), parameters(shapes=CUT_SHAPES)
    alone, peer = FusedAdam(ours), torch.optim.AdamW(theirs, **SETTINGS)
    alone.load(tmp_path / "world.h5")
    for step in range(3):
        step_peer(peer, theirs, step)
    assert_same(ours, theirs)
    assert_same(
        *(
            [each.state[p]["exp_avg"] for p in each.param_groups[0]["params"]]
            for each in (alone, peer)
        )
    )


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    choose_gpu(rank)
    never_closed = ExitStack()  # the script ends with its group alive
    never_closed.enter_context(process_group(folder, rank, RANKS))
    with on_device():
        optimizer = job(rank, folder)
