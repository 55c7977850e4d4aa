# SPDX-License-Identifier: Apache-2.0
"""Sharding with mpi4py."""

import threading
from functools import partial

import numpy as np
import pytest
import torch
from conftest import RANK, RANKS, WORLD
from torch.nn import Parameter
from torch.optim import AdamW
from twins import SHAPES, Lamb, assert_same, give_gradients, holds, ones, parameters

import fusestep
from fusestep.torch import DistributedFusedLamb, FusedAdam, FusedLion, FusedMuon, FusedSGD

CUT_SHAPES = [*SHAPES, (100_000,)]  # the last spans both ranks' shards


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
    assert_same([fused.read_state(ours[6], "exp_avg")], [peer.state[theirs[6]]["exp_avg"]])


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
    assert_same([fused.read_state(ours[6], "exp_avg")], [peer.state[theirs[6]]["last"][1]])


def test_lamb_clips_each_ranks_gradient_before_the_sum():
    param = Parameter(torch.ones(2))
    param.grad = torch.tensor([30.0, 0] if RANK == 0 else [0, 0.25])
    fused = DistributedFusedLamb([param], clip_after_allreduce=False, max_grad_norm=1, comm=WORLD)
    fused.step()
    assert fused.read_state(param, "exp_avg").tolist() == pytest.approx([0.05, 0.025], rel=1e-5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("way", ["scaler.step", "unscale_", "apex"])
def test_every_ranks_scaler_sees_one_ranks_overflow(way, device):
    params = parameters()
    fused, scaler = FusedAdam(params, comm=WORLD), torch.amp.GradScaler(device, 8.0)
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
    first.consolidate_state_dict(to=None)
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def on_rank_1(bad, good):
    return bad if RANK == 1 else good


def sharded_arrays():
    group = fusestep.Group("g", fusestep.Sgd(lr=1)).add("w", w := np.zeros(3), np.ones(3))
    return fusestep.Optimizer([group], sharding=fusestep.Sharding(WORLD)), w


@pytest.mark.parametrize(
    "call",
    [
        lambda o, _: o.set_schedule(on_rank_1("other", "g"), fusestep.Schedule()),
        lambda o, _: on_rank_1(o.apply, o.step)(),
        lambda o, _: o.step(gradient_multiplier=on_rank_1("2", 2)),
        lambda o, _: o.set_rule("g", on_rank_1(None, fusestep.Sgd())),
        lambda o, _: o.read_state("w", on_rank_1("other", "master"), np.zeros(3)),
        lambda o, _: o.add_group(fusestep.Group("h", fusestep.Sgd(), moments=on_rank_1(4, "full"))),
        lambda o, path: fusestep.save(o, path, values={"loss": on_rank_1(None, 1.0)}),
        lambda o, path: fusestep.load(o, on_rank_1(None, path)),
        lambda *_: fusestep.Optimizer([], seed=on_rank_1(-1, 0), sharding=fusestep.Sharding(WORLD)),
    ],
)
def test_an_argument_that_one_rank_refuses_raises_on_all(call, folder):
    optimizer, w = sharded_arrays()
    with pytest.raises((fusestep.Error, TypeError), match=on_rank_1(None, "rank 1")):
        call(optimizer, folder / "never.h5")
    optimizer.step()
    assert set(w) == {-1}


def with_failing_hook(optimizer):
    with optimizer.register_step_pre_hook(lambda *_: on_rank_1([], [None])[0]):
        optimizer.step()


def with_bad_state(optimizer):
    optimizer.consolidate_state_dict(to=None)
    saved = optimizer.state_dict()
    saved["state"][0] = saved["state"][0] | on_rank_1({"exp_avg": torch.ones(2)}, {})
    optimizer.load_state_dict(saved)


@pytest.mark.parametrize(
    "call",
    [
        lambda _: FusedAdam([ones(1)], lr=on_rank_1(-1, 1), comm=WORLD),
        lambda _: FusedAdam(on_rank_1([], [ones(1)]), comm=WORLD),
        lambda _: FusedAdam([ones(1)], comm=WORLD, **on_rank_1({"lrr": 1}, {})),
        lambda optimizer: optimizer.save(*on_rank_1([], ["never.h5"])),
        lambda optimizer: optimizer.load("never.h5", **on_rank_1({"strict": False}, {})),
        with_failing_hook,
        lambda _: FusedAdam([Parameter(torch.ones(1, device=on_rank_1("meta", None)))], comm=WORLD),
        lambda _: DistributedFusedLamb([ones(1)], alignment=on_rank_1(3, 4), comm=WORLD),
        lambda o: o.add_param_group({"params": [on_rank_1(1.0, ones(1))]}),
        lambda o: o.step(lambda: 1 / on_rank_1(0, 1)),
        lambda o: o.step(grads=on_rank_1([], None)),
        lambda o: o.set_step(on_rank_1(1.5, 1)),
        lambda o: o.save(on_rank_1(None, "never.h5")),
        with_bad_state,
    ],
)
def test_an_error_in_a_pytorch_class_on_one_rank_raises_on_all(call):
    param = ones(3)
    optimizer = FusedAdam([param], lr=0.1, comm=WORLD)
    optimizer.step()
    with pytest.raises(on_rank_1(Exception, fusestep.Error), match=on_rank_1(None, "rank 1")):
        call(optimizer)
    optimizer.step()
    assert holds(param, 0.8)


def test_two_threads_save_in_opposite_orders(folder):
    comms, paths = [WORLD.Dup(), WORLD.Dup()], []
    optimizers = [FusedAdam([ones(3)], comm=comm) for comm in comms]

    def save(index):
        paths.append(optimizers[index].save(folder / f"thread{index}.h5").path)

    first, second = (threading.Thread(target=save, args=[k]) for k in (RANK, 1 - RANK))
    first.start()
    first.join(0.2)  # by now it waits for the other rank's second thread
    second.start()
    for thread in first, second:
        thread.join()
    assert sorted(paths) == [str(folder / f"thread{index}.h5") for index in (0, 1)]


@pytest.mark.parametrize("master", [True, "remainder"])
def test_shards_keep_their_masters_unless_an_edit_changes_the_weight(master):
    param = ones(20_000, dtype=torch.bfloat16)
    optimizer = FusedAdam([param], lr=1e-3, master_weights=master, comm=WORLD)
    for _ in range(125):
        optimizer.step()
        with torch.no_grad():
            param.clamp_(-4, 4)
    assert holds(param, 0.875)
    param.data.clamp_(max=0.5)
    optimizer.param_groups[0]["lr"] = 0.125
    optimizer.step()
    assert holds(param, 0.375)


def test_each_rank_holds_its_shard_and_edits_it():
    param = ones(200_000)
    optimizer = FusedLion([param], betas=(0.5, 0.5), comm=WORLD)
    optimizer.step()
    (begin, end), kept = optimizer.state[param]["shard"], optimizer.state[param]["exp_avg"]
    assert kept.shape == (end - begin,) and WORLD.allreduce(len(kept)) == 200_000 > len(kept)
    optimizer.step()
    assert holds(kept, 0.75)
    kept.fill_(3 + 2 * RANK)
    optimizer.param_groups[0]["step"] = 10
    optimizer.step()
    assert holds(optimizer.read_state(param, "exp_avg")[begin:end], 2 + RANK)
    assert optimizer.state[param]["step"] == 11

    optimizer.write_state(param, "exp_avg", torch.zeros(200_000))
    optimizer.max_grad_norm = 1e9  # which needs a new engine
    optimizer.step()
    assert holds(optimizer.state[param]["exp_avg"], 0.5)


@pytest.mark.parametrize("make", [FusedMuon, partial(FusedSGD, momentum=0.5, dampening=0.5)])
def test_sharding_changes_no_bit_of_weights_masters_or_averages(make):
    shapes = [(33, 5), (7,), (200, 100)]
    ours, alone = parameters(torch.bfloat16, shapes), parameters(torch.bfloat16, shapes)
    options = {"lr": 0.01, "master_weights": True, "average": fusestep.Average(decay=0.5)}
    optimizers = [make(ours, comm=WORLD, **options), make(alone, **options)]
    for param in *ours, *alone:  # as when the model is loaded after the optimizer is made
        param.data.mul_(2)
    for step in range(3):
        give_gradients(step, ours, alone)
        for optimizer in optimizers:
            optimizer.step()
    optimizers[0].consolidate_state_dict(to=None)
    torch.testing.assert_close(*(each.state_dict()["state"] for each in optimizers), rtol=0, atol=0)
    for _ in "in", "out":
        for optimizer in optimizers:
            optimizer.swap_averages()
        assert_same(ours, alone, 0)
