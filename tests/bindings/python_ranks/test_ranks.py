# SPDX-License-Identifier: Apache-2.0
"""Run on two ranks: sharding with mpi4py, and DTensors over gloo."""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from mpi4py import MPI
from torch.distributed._functional_collectives import all_reduce
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn import Parameter
from torch.optim import AdamW

import fusestep
from fusestep.torch import DistributedFusedLamb, FusedAdam

sys.path.append(str(Path(__file__).parents[1] / "python"))
from twins import SHAPES, Lamb, assert_same, give_gradients, parameters

WORLD = MPI.COMM_WORLD
RANK, RANKS = WORLD.rank, WORLD.size
CUT_SHAPES = [*SHAPES, (100_000,)]  # the last spans both ranks' shards


@pytest.fixture(scope="module")
def folder(request):
    path = Path(WORLD.bcast(tempfile.mkdtemp() if RANK == 0 else None))
    yield path
    if not request.session.testsfailed:  # or the other rank may never come
        WORLD.barrier()
    if RANK == 0:
        shutil.rmtree(path)


def give_own_and_total(step, ours, theirs, factor=1.0):
    """Each rank's own gradient to `ours`, and their sum times `factor` to `theirs`."""
    gradients = []
    for rank in range(RANKS):
        give_gradients(step * RANKS + rank, theirs)
        gradients.append([p.grad for p in theirs])
    for param, parts in zip(theirs, zip(*gradients, strict=True), strict=True):
        param.grad = factor * sum(parts)
    give_gradients(step * RANKS + RANK, ours)


def test_arrays_are_averaged_and_saved_for_any_rank_count(folder):
    def build(**options):
        w, dw = np.full(100_000, 1.0 + RANK), np.full(100_000, 1.0 + 2 * RANK)
        group = fusestep.Group("g", fusestep.Sgd(lr=0.25, momentum=0.5)).add("w", w, dw)
        return fusestep.Optimizer([group], **options), w

    sharded, w = build(sharding=fusestep.Sharding(WORLD))
    sharded.step()
    assert set(w) == {1 - 0.25 * 2}
    fusestep.save(sharded, folder / "arrays.h5")
    alone, v = build()
    fusestep.load(alone, folder / "arrays.h5")
    alone.step()
    assert set(v) == {0.5 - 0.25 * (0.5 * 2 + 1 + 2 * RANK)}


def test_all_ranks_raise_when_they_disagree():
    with pytest.raises(fusestep.Error, match=r"disagree.*lr"):
        FusedAdam(parameters(), lr=0.1 * (1 + RANK), comm=WORLD)


def test_a_bad_gradient_on_one_rank_raises_on_all():
    param = Parameter(torch.ones(2))
    fused = FusedAdam([param], comm=WORLD)
    param.grad = torch.ones(2).to_sparse() if RANK == 1 else torch.ones(2)
    with pytest.raises(fusestep.Error, match="sparse" if RANK == 1 else "rank 1"):
        fused.step()
    assert fused.report().steps == 0


def test_adam_broadcasts_averages_and_clips():
    ours, theirs = parameters(shapes=CUT_SHAPES), parameters(shapes=CUT_SHAPES)
    ours[3].data += RANK
    fused = FusedAdam(ours[:3], lr=0.01, weight_decay=0.01, max_grad_norm=1.0, comm=WORLD)
    fused.add_param_group({"params": ours[3:]})
    assert_same(ours, theirs, 0)
    peer = AdamW(theirs, lr=0.01)
    for step in range(4):
        give_own_and_total(step, ours, theirs, 1 / RANKS)
        torch.nn.utils.clip_grad_norm_(theirs, 1.0)
        fused.step()
        peer.step()
        assert_same(ours, theirs)
        fused.load_state_dict(fused.state_dict())
    assert_same([fused.state[ours[6]]["exp_avg"]], [peer.state[theirs[6]]["exp_avg"]])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_grad_scaled_by_nranks": False},
        {"nproc_per_node": 1},
        {"nproc_per_node": 1, "use_hierarchical_allreduce": True},
        {"nproc_per_node": RANKS, "use_hierarchical_allreduce": True, "alignment": 4},
        {"clip_after_allreduce": False},
    ],
)
def test_lamb_with_paddles_options(options):
    ours, theirs = parameters(shapes=CUT_SHAPES), parameters(torch.float64, CUT_SHAPES)
    fused, peer = DistributedFusedLamb(ours, lr=0.01, comm=WORLD, **options), Lamb(theirs, 0.01)
    factor = 1 if options.get("is_grad_scaled_by_nranks", True) else 1 / RANKS
    for step in range(3):
        give_own_and_total(step, ours, theirs, factor)
        fused.step()
        peer.step()
        assert_same(ours, theirs)
    assert_same([fused.state[ours[6]]["exp_avg"]], [peer.state[theirs[6]]["last"][1]])


def test_lamb_clips_each_ranks_gradient_before_the_sum():
    param = Parameter(torch.ones(2))
    param.grad = torch.tensor([30.0, 0] if RANK == 0 else [0, 0.25])
    fused = DistributedFusedLamb([param], clip_after_allreduce=False, max_grad_norm=1, comm=WORLD)
    fused.step()
    assert fused.state[param]["exp_avg"].tolist() == pytest.approx([0.05, 0.025], rel=1e-5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("way", ["scaler.step", "unscale_", "apex"])
def test_every_ranks_scaler_sees_one_ranks_overflow(way):
    params = parameters()
    fused, scaler = FusedAdam(params, comm=WORLD), torch.amp.GradScaler("cpu", 8.0)
    for step, scale in enumerate([8, 4, 4]):
        give_gradients(step, params, scale=scaler.scale(torch.ones(())).item())
        params[2].grad[0] += float("inf") if step == RANK == 1 else 0
        if way == "unscale_":
            scaler.unscale_(fused)
        if way == "apex":
            fused.step(grad_scaler=scaler)
        else:
            scaler.step(fused)
        scaler.update()
        assert (scaler.get_scale(), fused.report().applied) == (scale, step != 1)


def test_a_sharded_file_resumes_on_one_process(folder):
    ours, other = parameters(torch.float16, CUT_SHAPES), parameters(torch.float16, CUT_SHAPES)
    first = FusedAdam(ours, master_weights=True, comm=WORLD)
    second = FusedAdam(other, master_weights=True)
    give_gradients(RANK, ours)
    first.step()
    first.save(folder / "torch.h5")
    second.load(folder / "torch.h5")
    assert_same(ours, other, 0)
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


class TestWithTorchDistributed:
    @pytest.fixture(scope="class")
    def mesh(self, folder):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GLOO_SOCKET_IFNAME", "lo")
            store = f"file://{folder}/store"
            dist.init_process_group("gloo", init_method=store, rank=RANK, world_size=RANKS)
            yield dist.device_mesh.init_device_mesh("cpu", (RANKS,))
            dist.destroy_process_group()

    @staticmethod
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
    def test_each_rank_updates_its_local_shard(self, mesh, placement):
        ours, theirs = self.run(mesh, placement, lambda p: FusedAdam(p, weight_decay=0.01), AdamW)
        assert_same([ours["exp_avg"].full_tensor()], [theirs["exp_avg"]])

    def test_with_comm_norms_are_of_whole_tensors(self, mesh):
        def make(params):
            return DistributedFusedLamb(params, lr=0.1, max_grad_norm=1.0, comm=WORLD)

        ours, theirs = self.run(mesh, Shard(0), make, lambda p: Lamb(p, lr=0.1), clip=1.0)
        assert_same([ours["exp_avg"].full_tensor()], [theirs["last"][1]])

    def test_pending_and_partial_gradients_are_completed(self, mesh):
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

    def test_what_would_see_one_shard_is_refused(self, mesh, folder):
        def sharded(axis):
            return [Parameter(distribute_tensor(torch.ones(4, 4), mesh, [Shard(axis)]))]

        with pytest.raises(fusestep.Error, match="max_grad_norm would see one shard"):
            FusedAdam(sharded(0), max_grad_norm=1.0).step()
        with pytest.raises(fusestep.Error, match="save would see one shard"):
            FusedAdam(sharded(0)).save(folder / "shard.h5")
        with pytest.raises(fusestep.Error, match=r"expected Shard\(0\) over the 1 ranks"):
            DistributedFusedLamb(sharded(0), comm=MPI.COMM_SELF)
        with pytest.raises(fusestep.Error, match=r"expected Shard\(0\) over the 2 ranks"):
            DistributedFusedLamb(sharded(1), comm=WORLD)
        replicated = Parameter(distribute_tensor(torch.ones(4), mesh, [Replicate()]))
        with pytest.raises(fusestep.Error, match="would be summed again"):
            DistributedFusedLamb([replicated], comm=WORLD)
        with pytest.raises(fusestep.Error, match="pass an mpi4py communicator"):
            DistributedFusedLamb(parameters())
