# SPDX-License-Identifier: Apache-2.0
"""A script that is right under DistributedDataParallel is right with `comm`, or stops."""

import io
import os
import signal
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from conftest import RANK, WORLD
from devices import DEVICE
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from twins import assert_same, give_gradients, holds, ones, parameters

import fusestep
from fusestep.torch import AdamW, DistributedFusedLamb, FusedSGD

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch.distributed")


def clip(model):
    nn.utils.clip_grad_norm_(model.parameters(), 1)


def clamp_unseen(model):
    model.weight.grad.data.clamp_(-1, 1)


def replace(model):
    model.weight.grad = model.weight.grad.clamp(-1, 1)


def backward(model, scale=lambda loss: loss):
    """Gives the gradients 10 and -2."""
    scale(model(torch.tensor([[-2.0 if RANK else 10.0]])).sum()).backward()


def line():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    return model


def clip_and_add(model):
    clip(model)
    backward(model)


def test_zeroing_between_backward_passes_is_no_edit():
    model = line()
    optimizer = FusedSGD(model.parameters(), lr=1.0, comm=WORLD)
    backward(model)
    clip_and_add(model)
    model.zero_grad(set_to_none=False)
    backward(model)
    backward(model)
    optimizer.step()
    assert model.weight.item() == -8


@pytest.mark.parametrize("edit", [clip, clamp_unseen, replace, clip_and_add])
def test_an_edit_of_a_gradient_that_is_not_yet_reduced_is_refused(edit):
    model = line()
    optimizer = FusedSGD(model.parameters(), lr=1.0, comm=WORLD)
    backward(model)
    edit(model)
    with pytest.raises(fusestep.Error, match="max_grad_norm"):
        optimizer.step()
    assert model.weight.item() == 0
    optimizer.zero_grad()
    backward(model)
    optimizer.step(gradient_multiplier=0.5)
    assert model.weight.item() == -2


def test_under_ddp_itself_gradients_may_be_edited_and_are_not_summed_again(mesh):
    model = DistributedDataParallel(line())
    optimizer = FusedSGD(model.parameters(), lr=1.0, comm=WORLD)
    for _ in range(3):
        optimizer.zero_grad()
        backward(model)
        clip(model)
        optimizer.step()
    assert holds(model.module.weight, -3)
    lamb = DistributedFusedLamb(model.parameters(), comm=WORLD)
    lamb.zero_grad()
    backward(model)
    with pytest.raises(fusestep.Error, match="is_grad_scaled_by_nranks=False"):
        lamb.step()


@pytest.mark.parametrize("clips", [False, True])
def test_unscaling_is_no_edit(clips):
    model, scaler = line(), torch.amp.GradScaler(DEVICE, 8.0)
    optimizer = FusedSGD(model.parameters(), lr=1.0, comm=WORLD)
    backward(model, scaler.scale)
    scaler.unscale_(optimizer)
    if clips:
        clip(model)
    with pytest.raises(fusestep.Error, match="max_grad_norm") if clips else nullcontext():
        scaler.step(optimizer)
    assert model.weight.item() == (0 if clips else -4)


class Features(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.norm, self.head, self.kind = nn.BatchNorm1d(3), nn.Linear(3, 1), kind
        self.register_buffer("buffer", torch.full((3,), 1.0 + RANK * (kind == "buffer")))
        self.frozen = nn.Parameter(torch.full((3,), 1.0 + RANK * (kind == "frozen")), False)

    def forward(self, inputs):
        if self.kind == "drifting":
            self.buffer += inputs.mean()
        return self.head(self.norm(inputs) * self.buffer.clone() * self.frozen).square().sum()


@pytest.mark.parametrize("shares", [False, True])
@pytest.mark.parametrize("kind", ["norm", "buffer", "frozen", "drifting"])
def test_buffers_that_differ_are_refused_until_they_are_shared(kind, shares):
    model = Features(kind)
    optimizer = AdamW([each for each in model.parameters() if each.requires_grad], comm=WORLD)
    if shares:
        optimizer.share_buffers(model)
        assert holds(model.buffer, 1) and holds(model.frozen, 1)
    is_refused = kind != "norm" and not shares
    name = "frozen" if kind == "frozen" else "buffer"
    words = f'"{name}" differs.*share_buffers'
    with pytest.raises(fusestep.Error, match=words) if is_refused else nullcontext():
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.arange(6.0).view(2, 3) * (1 + RANK)).backward()
            optimizer.step()
    assert optimizer.report().steps == (0 if is_refused else 3)


def narrow_run(comm):
    params = parameters(torch.bfloat16, [(), (0,), (9,), (8, 30, 20, 21)])
    params[3].data = params[3].data.contiguous(memory_format=torch.channels_last)
    return params, AdamW(params, moments="int8", comm=comm)


def train(params, optimizer, steps):
    for step in steps:
        give_gradients(step, params)
        optimizer.step()


def test_rank_0_saves_only_a_consolidated_state():
    (params, sharded), (others, alone) = narrow_run(WORLD), narrow_run(None)
    train(params, sharded, range(2))
    if RANK == 0:
        with pytest.raises(fusestep.Error, match="consolidate_state_dict"):
            torch.save(sharded.state_dict(), io.BytesIO())
    sharded.consolidate_state_dict()
    file = io.BytesIO()
    if RANK == 0:
        torch.save(sharded.state_dict(), file)
    data = WORLD.bcast(file.getvalue())
    assert len(data) < 4.3 * params[3].numel()

    resumed_params, resumed = narrow_run(WORLD)
    for each_params, each in (others, alone), (resumed_params, resumed):
        each.load_state_dict(torch.load(io.BytesIO(data)))
        for param, source in zip(each_params, params, strict=True):
            param.data.copy_(source)
        train(each_params, each, range(2, 4))
    train(params, sharded, range(2, 4))
    assert_same(others + resumed_params, params * 2, 0)
    with pytest.raises(fusestep.Error, match="only one rank's shard"):
        torch.save(sharded.state_dict(), io.BytesIO())
    sharded.consolidate_state_dict()
    sharded.state[params[3]]["exp_avg"].zero_()
    with pytest.raises(fusestep.Error, match="only one rank's shard"):
        torch.save(sharded.state_dict(), io.BytesIO())


@pytest.mark.parametrize("way", ["loaded", "filled in place", "in the background", "consolidated"])
def test_a_distributed_checkpoint_takes_narrow_shards(mesh, folder, way):
    (params, first), (others, second) = narrow_run(WORLD), narrow_run(WORLD)
    train(params, first, range(2))
    train(others, second, [7])
    if way == "consolidated":
        first.consolidate_state_dict()
    saved = {"weights": [param.detach() for param in params], "optimizer": first.state_dict()}
    if way == "in the background":
        dcp.async_save(saved, checkpoint_id=folder / way).result()
    else:
        dcp.save(saved, checkpoint_id=folder / way)
    loaded = {"weights": [param.detach() for param in others], "optimizer": second.state_dict()}
    dcp.load(loaded, checkpoint_id=folder / way)
    if way != "filled in place":
        second.load_state_dict(loaded["optimizer"])
    train(params, first, range(2, 4))
    train(others, second, range(2, 4))
    assert_same(others, params, 0)


@pytest.mark.parametrize("over", ["mpi", "gloo"])
@pytest.mark.parametrize("late_rank", [None, 0, 1])
def test_after_ctrl_c_all_ranks_can_save(mesh, folder, over, late_rank):
    """A late rank has begun a step when its signal comes, and the other has not."""
    param = ones(3)
    optimizer = FusedSGD([param], lr=0.25, comm=WORLD if over == "mpi" else dist.group.WORLD)
    optimizer.step()
    signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        if late_rank == 1 - RANK:
            raise KeyboardInterrupt
        signal.setitimer(signal.ITIMER_REAL, 0.02)
        while True:
            optimizer.step()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    optimizer.save(folder / "interrupted.h5")
    steps = optimizer.report().steps
    assert WORLD.allgather(steps) == [steps] * 2 and holds(param, 1 - steps / 4)


@pytest.mark.cpu(reason="the ranks may share a GPU")
@pytest.mark.skipif(torch.__version__ < "2.7", reason="its FSDP2 needs a GPU")
def test_fsdp2_sees_swaps_and_loads_after_a_validation(mesh, folder):
    from torch.distributed.fsdp import fully_shard

    model = nn.Linear(1, 2, bias=False)
    nn.init.ones_(model.weight)
    fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    average = fusestep.Average(decay=0.5)
    optimizer = FusedSGD(model.parameters(), lr=0.1, average=average, comm=WORLD)

    @torch.no_grad()
    def validate():
        return model(torch.ones(1))

    def step():
        optimizer.zero_grad()
        model(torch.ones(1)).sum().backward()
        optimizer.step()

    step()
    step()
    optimizer.swap_averages()
    assert holds(validate(), 0.875)
    optimizer.swap_averages()
    assert holds(validate(), 0.8)
    optimizer.save(folder / "fsdp.h5", model=model)
    step()
    assert holds(validate(), 0.7)
    optimizer.load(folder / "fsdp.h5", model=model)
    assert holds(validate(), 0.8)
