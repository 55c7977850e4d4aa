# SPDX-License-Identifier: Apache-2.0
"""DTensors on a mesh of 2 x 2 processes, against whole tensors. This file is also their script."""

import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from devices import DEVICE, ON_GPU, choose_gpu, on_device, process_group
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn import Parameter
from twins import Lamb, assert_same, give_gradients, parameters

from fusestep.torch import DistributedFusedLamb, FusedAdam

FSDP_RUNS = ON_GPU or hasattr(torch.cpu.Stream, "record_event")
SHAPES = [(7, 5), (1, 3), (260, 130)]
LAYOUTS = [
    (Shard(0), Shard(1)),
    (Replicate(), Shard(1)),
    (Shard(0), Shard(0)),
    (Shard(1), Replicate()),
    (Shard(1),),
    (Replicate(), Shard(0)),
]


def lamb(params, comm):
    return DistributedFusedLamb(
        params, lr=0.1, max_grad_norm=1.0, is_grad_scaled_by_nranks=False, comm=comm
    )


def whole(params):
    return [param.full_tensor() for param in params]


def change_layout_at_every_step(mesh, path):
    theirs = parameters(shapes=SHAPES)
    peer = Lamb(theirs, lr=0.1)
    for step, placements in enumerate(LAYOUTS):

        def place(tensor, placements=placements):
            used = mesh if len(placements) == 2 else mesh["model"]
            return distribute_tensor(tensor.detach().clone(), used, placements)

        ours = [Parameter(place(param * (step == 0))) for param in theirs]
        fused = lamb(ours, dist.group.WORLD)
        if step > 0:
            fused.load(path)
        give_gradients(step, theirs)
        for param, other in zip(ours, theirs, strict=True):
            param.grad = place(other.grad)
        torch.nn.utils.clip_grad_norm_(theirs, 1.0)
        fused.step()
        peer.step()
        assert_same(whole(ours), theirs)
        moments = whole(fused.read_state(param, "exp_avg") for param in ours)
        assert_same(moments, [peer.state[param]["last"][1] for param in theirs])
        fused.consolidate_state_dict(to=None)
        saved = fused.state_dict()
        assert_same([entry["exp_avg"] for entry in saved["state"].values()], moments)
        fused.load_state_dict(saved)
        fused.save(path)
    return theirs


def edit_one_shared_block(mesh):
    param = Parameter(distribute_tensor(torch.ones(4), mesh, [Replicate(), Shard(0)]))
    param.grad = torch.ones_like(param)
    fused = FusedAdam([param], betas=(0.5, 0.5), comm=dist.group.WORLD)
    fused.step()
    if mesh.get_local_rank("model") == 0:
        fused.state[param]["exp_avg"].fill_(3)
    fused.step()
    assert fused.read_state(param, "exp_avg").full_tensor().tolist() == [2, 2, 0.75, 0.75]


def train_with_tensor_and_data_parallelism(mesh):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    def network():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 6))

    ours, theirs = network(), network()
    parallelize_module(ours, mesh["model"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(ours, mesh=mesh["data"])
    fused, peer = lamb(ours.parameters(), dist.group.WORLD), Lamb(theirs.parameters(), lr=0.1)
    for inputs in torch.randn(2, 3, 6):
        for model in (ours, theirs) if FSDP_RUNS else (theirs,):
            model.zero_grad()
            model(inputs).square().sum().backward()
        for param, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            if not FSDP_RUNS:
                param.grad = distribute_tensor(other.grad.clone(), mesh, param.placements)
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        fused.step()
        peer.step()
    assert_same(whole(ours.parameters()), list(theirs.parameters()))
    return fused, theirs


def job(rank, folder):
    mesh = dist.device_mesh.init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("data", "model"))
    expected = change_layout_at_every_step(mesh, folder / "layouts.h5")
    edit_one_shared_block(mesh)
    fused, model = train_with_tensor_and_data_parallelism(mesh)
    fused.save(folder / "model.h5")
    if rank == 0:
        torch.save({"layouts": expected, "model": list(model.parameters())}, folder / "expected.pt")


def test_any_placement_clips_takes_lamb_saves_and_loads(tmp_path):
    jobs = [subprocess.Popen([sys.executable, __file__, str(rank), tmp_path]) for rank in range(4)]
    try:
        assert [each.wait(timeout=200) for each in jobs] == [0] * 4
    finally:
        for each in jobs:
            each.kill()

    for name, expected in torch.load(tmp_path / "expected.pt", weights_only=True).items():
        alone = [Parameter(torch.zeros_like(param)) for param in expected]
        lamb(alone, None).load(tmp_path / f"{name}.h5")
        assert_same(alone, expected)


if __name__ == "__main__":
    own_rank, shared = int(sys.argv[1]), Path(sys.argv[2])
    choose_gpu(own_rank)
    with process_group(shared, own_rank, 4), on_device():
        job(own_rank, shared)
