# SPDX-License-Identifier: Apache-2.0
"""Overlap, over MPI and over a process group, against the same run without it."""

import copy
import gc
import os
import pickle
import time
import weakref
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from conftest import RANK, WORLD
from devices import DEVICE, foreign_alias
from torch import nn
from twins import assert_same

import fusestep
from fusestep.torch import DistributedFusedLamb, FusedAdam, FusedLion, FusedMuon, FusedSGD


@pytest.fixture(params=["mpi", "process group"])
def comm(request, mesh):
    return WORLD if request.param == "mpi" else dist.group.WORLD


class Network(nn.Module):
    """Several buckets, a frozen and an unused parameter, and one used outside its module."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(64, 600), nn.Linear(600, 600)
        self.first.bias.requires_grad_(False)
        self.unused, self.borrowed = nn.Linear(3, 3), nn.Linear(600, 500, bias=False)

    def forward(self, inputs):
        hidden = self.second(self.first(inputs).tanh()).tanh()
        return (hidden @ self.borrowed.weight.T).square().mean()


def batch(step):
    return torch.randn(4, 64, generator=torch.Generator().manual_seed(2 * step + RANK))


def plain_step(model, optimizer, step):
    optimizer.zero_grad()
    loss = model(batch(step))
    loss.backward()
    optimizer.step()
    return loss.item()


def same_with_overlap(make, one_step=plain_step):
    runs = []
    for overlap in (False, True, "weights"):
        model = Network()
        optimizer = make(model.parameters(), overlap=overlap)
        results = [one_step(model, optimizer, step) for step in range(4)]
        runs.append((results, [param.detach().clone() for param in model.parameters()]))
    for results, weights in runs[1:]:
        assert results == runs[0][0]
        assert_same(weights, runs[0][1], 0)
    assert not torch.equal(runs[1][1][0], Network().first.weight)


def test_arrays_are_reported_and_awaited_by_name(comm):
    weights, gradients = np.zeros((2, 300_000)), np.zeros((2, 300_000))
    group = fusestep.Group("g", fusestep.Sgd(lr=1.0))
    for index, name in enumerate("ab"):
        group.add(name, weights[index], gradients[index])
    optimizer = fusestep.Optimizer([group], sharding=fusestep.Sharding(comm, overlap=True))
    for step in (1, 2):
        for index in (RANK, 1 - RANK):
            gradients[index] = index + 2 * RANK
            optimizer.gradients_ready("ab"[index])
        optimizer.step()
        optimizer.wait_for_weights(["b"])
        assert set(weights[1]) == {-2 * step}
        optimizer.wait_for_weights()
        assert set(weights[0]) == {-step}
    with pytest.raises(fusestep.Error, match="no tensor"):
        optimizer.gradients_ready(["c"])
    optimizer.step()
    del optimizer
    assert set(weights[1]) == {-6}


@pytest.mark.parametrize("kind", [FusedAdam, FusedLion, FusedSGD, FusedMuon, DistributedFusedLamb])
def test_every_class_gives_the_same_bits(comm, kind):
    options = {"max_grad_norm": 0.1, "comm": comm} | ({"ns_steps": 1} if kind is FusedMuon else {})
    same_with_overlap(lambda params, overlap: kind(params, overlap=overlap, **options))


def test_a_window_gives_the_same_bits(comm):
    same_with_overlap(
        lambda params, overlap: DistributedFusedLamb(
            params, gradient_accumulation_steps=2, comm=comm, overlap=overlap
        )
    )


def two_backward_passes(model, optimizer, step):
    optimizer.zero_grad(set_to_none=False)
    for part in range(2):
        model(batch(2 * step + part)).backward()
    optimizer.step()


def edits_on_one_rank(model, optimizer, step):
    optimizer.zero_grad()
    model(batch(step)).backward()
    if RANK == 1 and step == 0:
        nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
    if RANK == 1 and step == 1:
        model.borrowed.weight.grad = None
    if RANK == 1 and step == 2:
        model.borrowed.weight.grad = 2 * model.borrowed.weight.grad
    optimizer.step()


def edits_that_leave_the_version(model, optimizer, step):
    optimizer.zero_grad()
    model(batch(step)).backward()
    gradient = model.borrowed.weight.grad
    if step == 0:
        time.sleep(0.1 * RANK)  # the other rank's memory is still to be sent
        gradient.data = gradient.data.clamp(-1e-4, 1e-4)
    time.sleep(0.1)
    if step == 1:
        gradient.data.neg_()
    if step == 2:
        foreign_alias(gradient)[[3, 4]] = foreign_alias(gradient)[[4, 3]]
    if step == 3:
        dist.all_reduce(gradient)
    optimizer.step()


def thaws_a_parameter(model, optimizer, step):
    model.first.bias.requires_grad_(step > 0)
    return plain_step(model, optimizer, step)


def a_dropped_batch(model, optimizer, step):
    if step % 2 == RANK:
        model(batch(9)).backward()
    return plain_step(model, optimizer, step)


def scaled(model, optimizer, step):
    scaler = torch.amp.GradScaler(DEVICE, init_scale=4.0)
    optimizer.zero_grad()
    scaler.scale(model(batch(step))).backward()
    if step % 2:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)


def reads_and_writes_after_the_step(model, optimizer, step):
    plain_step(model, optimizer, step)
    if step == 0:
        return [value.sum().item() for value in model.state_dict().values()]
    if step == 1:
        return copy.deepcopy(model)(batch(0)).item()
    if step == 2:
        return pickle.loads(pickle.dumps(model))(batch(0)).item()
    model.borrowed.weight.data.mul_(0.5)
    return optimizer.read_state(model.first.weight, "exp_avg").sum().item()


@pytest.mark.parametrize(
    "one_step",
    [
        two_backward_passes,
        edits_on_one_rank,
        edits_that_leave_the_version,
        thaws_a_parameter,
        a_dropped_batch,
        scaled,
        reads_and_writes_after_the_step,
    ],
)
def test_training_loops_need_no_change(comm, one_step):
    edits = one_step.__name__.startswith("edits")
    same_with_overlap(partial(FusedAdam, comm=comm, check_ranks=not edits), one_step)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_model_waits_for_its_weights(in_place):
    def compiled_step(model, optimizer, step):
        if in_place:
            model.compile(backend="aot_eager", fullgraph=True)
            return plain_step(model, optimizer, step)
        return plain_step(torch.compile(model, backend="aot_eager"), optimizer, step)

    try:
        same_with_overlap(
            lambda p, overlap: FusedAdam(p, comm=WORLD, overlap=overlap), compiled_step
        )
    finally:
        torch.compiler.reset()


def in_evaluation(model):
    with torch.no_grad():
        model.first(batch(0))


def under_functorch(model):
    weights = dict(model.named_parameters())
    torch.func.grad(lambda each: torch.func.functional_call(model, each, batch(0)))(weights)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("use", ["scripted", in_evaluation, under_functorch, "asked"])
def test_code_that_could_read_any_weight_unseen_waits_for_all(use):
    if use == "scripted" and not hasattr(torch.jit, "script"):
        pytest.skip("this PyTorch has no TorchScript")
    model = Network()
    scripted = torch.jit.script(model) if use == "scripted" else None
    optimizer = FusedAdam(model.parameters(), comm=WORLD, overlap="weights")
    plain_step(model, optimizer, 0)
    assert type(model.unused.weight) is not nn.Parameter
    if use == "scripted":
        scripted(batch(0))
    elif use == "asked":
        optimizer.wait_for_weights()
    else:
        use(model)
    assert {type(param) for param in model.parameters()} == {nn.Parameter}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_nothing_to_wait_for(comm):
    model = Network()
    optimizer = FusedAdam(model.parameters(), comm=comm, overlap="weights")
    plain_step(model, optimizer, 0)
    assert type(model.unused.weight) is not nn.Parameter
    if (child := os.fork()) == 0:
        os._exit(int({type(param) for param in model.parameters()} != {nn.Parameter}))
    assert os.waitpid(child, 0)[1] == 0


def test_backward_passes_without_a_step_keep_one_gradient():
    param = nn.Parameter(torch.zeros(4))
    optimizer = FusedSGD([param], lr=1.0, comm=WORLD, overlap=True)
    storages = []
    for _ in range(5):
        optimizer.zero_grad()
        param.sum().backward()
        storages.append(weakref.ref(param.grad.untyped_storage()))
    assert [each() is not None for each in storages] == [True, False, False, False, True]
    optimizer.step()
    assert param.tolist() == [-1] * 4


def test_the_backward_pass_starts_the_reduction():
    param = nn.Parameter(torch.zeros(4))
    optimizer = FusedSGD([param], lr=1.0, comm=WORLD, overlap=True)
    reported = []
    overlap = optimizer._internals.engine.overlap
    lend, overlap._lend = overlap._lend, lambda *report: (reported.append(report), lend(*report))
    (param * (1 + 2 * RANK)).sum().backward()
    assert [(index, gradient.is_set_to(param.grad)) for index, gradient in reported] == [(0, True)]
    optimizer.step()
    assert param.tolist() == [-2] * 4


def test_parameters_are_ordinary_again_once_the_optimizer_is_gone(comm):
    model = Network()
    optimizer = FusedAdam(model.parameters(), comm=comm, overlap="weights")
    plain_step(model, optimizer, 0)
    del optimizer
    gc.collect()
    assert {type(param) for param in model.parameters()} == {nn.Parameter}
    assert not any(param._post_accumulate_grad_hooks for param in model.parameters())


def test_with_plain_overlap_no_use_of_a_weight_is_stale(comm):
    param = nn.Parameter(torch.zeros(2_000_000))
    optimizer, view = FusedSGD([param], lr=1.0, comm=comm, overlap=True), param.detach()
    for step in range(1, 4):
        optimizer.zero_grad()
        param.sum().backward()
        optimizer.step()
        for use in view, torch.asarray(param, requires_grad=True), nn.Parameter(param):
            assert (use == -step).all()
