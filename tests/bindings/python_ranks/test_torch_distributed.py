# SPDX-License-Identifier: Apache-2.0
"""DTensors, checkpoints and sharding wrappers of torch.distributed, over gloo."""

import pickle
from importlib import import_module

import pytest
import torch
import torch.distributed.checkpoint as dcp
from conftest import RANK, WORLD
from mpi4py import MPI
from torch.distributed._functional_collectives import all_reduce
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn import Parameter
from torch.optim import AdamW
from twins import Lamb, assert_same, give_gradients, holds, ones, parameters

import fusestep
from fusestep.torch import DistributedFusedLamb, FusedAdam

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch.distributed")


def run(mesh, placement, make, make_peer, clip=float("inf")):
    theirs = parameters(shapes=[(7, 5), (1, 3)])
    ours = [Parameter(distribute_tensor(p.detach().clone(), mesh, [placement])) for p in theirs]
    fused, peer = make(ours), make_peer(theirs)
    for step in range(3):
        give_gradients(step, theirs)
        for a, b in zip(ours, theirs, strict=True):
            a.grad = distribute_tensor(b.grad.clone(), mesh, [placement])
        torch.nn.utils.clip_grad_norm_(theirs, clip)
        fused.step()
        peer.step()
        assert_same([p.full_tensor() for p in ours], theirs)
        fused.load_state_dict(fused.state_dict())
    return fused.state[ours[0]], peer.state[theirs[0]]


@pytest.mark.parametrize("placement", [Shard(0), Shard(1), Replicate()])
def test_each_rank_updates_its_local_shard(mesh, placement):
    ours, theirs = run(mesh, placement, lambda p: FusedAdam(p, weight_decay=0.01), AdamW)
    assert_same([ours["exp_avg"].full_tensor()], [theirs["exp_avg"]])


@pytest.mark.parametrize("axis", [0, 1])
def test_with_comm_norms_are_of_whole_tensors(mesh, axis):
    def make(params):
        return DistributedFusedLamb(params, lr=0.1, max_grad_norm=1.0, comm=WORLD)

    ours, theirs = run(mesh, Shard(axis), make, lambda p: Lamb(p, lr=0.1), clip=1.0)
    assert_same([ours["exp_avg"].full_tensor()], [theirs["last"][1]])


def test_pending_and_partial_gradients_are_completed(mesh):
    whole = [Parameter(distribute_tensor(torch.ones(4), mesh, [Replicate()])) for _ in "ab"]
    plain = Parameter(torch.ones(4))
    own = torch.full((4,), 1.0 + RANK)
    plain.grad = all_reduce(own, "sum", mesh)
    whole[0].grad = DTensor.from_local(own.clone(), mesh, [Partial()])
    whole[1].grad = whole[0].grad.redistribute(placements=[Replicate()], async_op=True)
    fused = FusedAdam([plain, *whole])
    fused.step()
    moments = [fused.state[p]["exp_avg"].to_local() for p in whole]
    assert_same([fused.state[plain]["exp_avg"], *moments], [torch.full((4,), 0.3)] * 3)


def test_what_would_see_one_shard_is_refused(mesh, folder):
    def sharded(axis):
        return [Parameter(distribute_tensor(torch.ones(4, 4), mesh, [Shard(axis)]))]

    with pytest.raises(fusestep.Error, match="max_grad_norm would see one shard"):
        FusedAdam(sharded(0), max_grad_norm=1.0).step()
    with pytest.raises(fusestep.Error, match="save would see one shard"):
        FusedAdam(sharded(0)).save(folder / "shard.h5")
    with pytest.raises(fusestep.Error, match="over the 1 ranks"):
        DistributedFusedLamb(sharded(0), comm=MPI.COMM_SELF)
    replicated = Parameter(distribute_tensor(torch.ones(4), mesh, [Replicate()]))
    with pytest.raises(fusestep.Error, match="would be summed again"):
        DistributedFusedLamb([replicated], comm=WORLD)
    with pytest.raises(fusestep.Error, match="Pass their process group"):
        DistributedFusedLamb(parameters())


@pytest.mark.parametrize("master", [True, "remainder"])
@pytest.mark.parametrize(
    "layouts", [("whole", "rows"), ("rows", "whole"), ("rows", "comm"), ("comm", "rows and comm")]
)
def test_a_distributed_checkpoint_resumes_to_the_bit_in_another_layout(
    mesh, folder, layouts, master
):
    """In the layout "whole", each rank is a job of one process."""
    shapes = [(7, 5), (1, 3), (30, 70, 41)]

    def place(tensor, layout):
        return distribute_tensor(tensor, mesh, [Shard(0)]) if "rows" in layout else tensor

    def build(layout):
        start = parameters(torch.bfloat16, shapes)
        model = torch.nn.ParameterList(Parameter(place(p.detach(), layout)) for p in start)
        options = {"master_weights": master, "average": fusestep.Average(decay=0.5)}
        return model, FusedAdam(
            model.parameters(), comm=WORLD if "comm" in layout else None, **options
        )

    def train(model, optimizer, layout, steps):
        for step in steps:
            give_gradients(step, source := parameters(torch.bfloat16, shapes))
            for param, other in zip(model, source, strict=True):
                param.grad = place(other.grad, layout)
            optimizer.step()
        optimizer.zero_grad()

    def whole_state(model, optimizer):
        keys = "exp_avg", "exp_avg_sq", "master_param", "average"
        entries = [
            {key: optimizer.read_state(param, key) for key in keys}
            | {"weight": param.detach(), "step": optimizer.state[param]["step"]}
            for param in model
        ]
        return [{k: getattr(v, "full_tensor", v.clone)() for k, v in e.items()} for e in entries]

    runs, path = list(map(build, layouts)), folder / f"{layouts}{master}"
    train(*runs[0], layouts[0], range(3))
    dcp.save(dict(zip("mo", get_state_dict(*runs[0]), strict=True)), checkpoint_id=path)
    loaded = dict(zip("mo", get_state_dict(*runs[1]), strict=True))
    dcp.load(loaded, checkpoint_id=path)
    set_state_dict(*runs[1], model_state_dict=loaded["m"], optim_state_dict=loaded["o"])
    for each, layout in zip(runs, layouts, strict=True):
        train(*each, layout, range(3, 5))
    torch.testing.assert_close(*(whole_state(*each) for each in runs), rtol=0, atol=0)
    assert runs[1][1].report().steps == 5


def test_masters_follow_a_model_that_is_loaded_in_place(mesh, folder):
    def sharded(value):
        return distribute_tensor(torch.full((4,), value).bfloat16(), mesh, [Shard(0)])

    param = Parameter(sharded(4.0))
    param.grad = sharded(1.0)
    optimizer = FusedAdam([param], lr=0.125, master_weights=True)
    optimizer.step()
    dcp.save({"w": sharded(2.0)}, checkpoint_id=folder / "weights")
    dcp.load({"w": param.detach()}, checkpoint_id=folder / "weights")
    optimizer.step()
    assert holds(param.full_tensor(), 1.875)


def test_a_pickled_lamb_of_an_earlier_release_steps():
    stored = DistributedFusedLamb([ones(1)], lr=0.1, lamb_weight_decay=0, comm=WORLD)
    stored._sharding["hierarchical"] = True  # as 0.1 and 0.2 had it
    loaded = pickle.loads(pickle.dumps(stored))
    (param,) = loaded.param_groups[0]["params"]
    param.grad = torch.ones_like(param)
    loaded.step()
    assert holds(param, 0.9)


@pytest.mark.skipif("NCCL: yes" in fusestep.build_info(), reason="this build has NCCL")
def test_a_build_without_nccl_says_so():
    with pytest.raises(fusestep.Error, match=r"nccl.*FUSESTEP_ENABLE_NCCL"):
        fusestep.Optimizer([], sharding=fusestep.Sharding(WORLD, transport="nccl"))


def test_a_norm_of_one_ranks_part_of_the_model_is_refused(mesh):
    params = [ones(1), ones(1)]
    with pytest.raises(fusestep.Error, match=r"ZeroRedundancyOptimizer.*one shard only"):
        ZeroRedundancyOptimizer(params, FusedAdam, max_grad_norm=1.0).step()
    zero = ZeroRedundancyOptimizer(params, FusedAdam, lr=0.1)
    for _ in range(2):
        zero.step()
    assert all(holds(param, 0.8) for param in params)

    import_module("torch.distributed.fsdp")
    params[0]._fsdp_flattened = True  # FSDP1 itself needs a GPU in PyTorch 2.6
    with pytest.raises(fusestep.Error, match=r"FSDP1.*one shard only"):
        FusedAdam(params, max_grad_norm=1.0).step()
    with pytest.raises(fusestep.Error, match="FSDP1 flattens"):
        DistributedFusedLamb(params, comm=MPI.COMM_SELF)
