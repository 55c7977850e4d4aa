# SPDX-License-Identifier: Apache-2.0
"""The way of GPU tensors under a process group, and what ends such a job. Without a GPU,
the host takes that way over gloo. This file is also the script of its jobs."""

import gc
import os
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from devices import choose_gpu, on_device, process_group

import fusestep
from fusestep import _gloo, _group_link, _process_group
from fusestep.torch import DistributedFusedLamb, FusedAdam, FusedMuon

RANKS = 3
SHAPES = [(300, 200), (7,), (40, 9)]


def use_collectives():
    """Returns the count of each call that the library makes on the group from then on."""
    own_choice = _process_group.GroupRanks.link_for
    _process_group.GroupRanks.link_for = lambda self, gpu: (
        own_choice(self, gpu) or _group_link.GroupLink(self.group, torch.device("cpu"))
    )
    calls = Counter()

    class Counting:
        def __getattr__(self, name):
            calls[name] += 1
            return getattr(dist, name)

    _group_link.dist = Counting()
    return calls


def tensors(seed, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in SHAPES]


def parameters(seed=0, dtype=torch.float32):
    return list(map(torch.nn.Parameter, tensors(seed, dtype)))


def backward(params, seed):
    sum((p * g).sum() for p, g in zip(params, tensors(seed), strict=True)).backward()


def follows(rank, make, make_peer, dtype=torch.float32):
    """The peer is one process, which is given the mean of the ranks' gradients."""
    ours, theirs = parameters(rank, dtype), parameters(0, dtype)
    fused, peer = make(ours, comm=dist.group.WORLD), make_peer(theirs)
    for step in range(2):
        by_rank = [tensors(10 * step + each, dtype) for each in range(RANKS)]
        for k, (a, b) in enumerate(zip(ours, theirs, strict=True)):
            a.grad, b.grad = by_rank[rank][k], sum(each[k] for each in by_rank) / RANKS
        fused.step()
        peer.step()
    torch.testing.assert_close(ours, theirs)


def trains(rank, folder):
    calls, world = use_collectives(), dist.group.WORLD
    for dtype in torch.float32, torch.float64:
        follows(
            rank,
            lambda params, comm: FusedAdam(params, lr=0.1, eps=0.1, comm=comm),
            lambda params: torch.optim.Adam(params, lr=0.1, eps=0.1),
            dtype,
        )
    assert calls["reduce_scatter_tensor"] == calls["all_gather_into_tensor"] == 4
    # bf16 would magnify the difference between two orders of summing the gradients.
    muon = partial(FusedMuon, lr=0.01, products="full")
    follows(rank, lambda p, comm: muon(p, comm=comm), muon)
    assert calls["reduce"] > 0
    assert calls["batch_isend_irecv"] == 0

    alone = [dist.new_group([each]) for each in range(RANKS)]
    replicas = {"nproc_per_node": 1, "is_grad_scaled_by_nranks": False, "epsilon": 0.1}
    follows(
        rank,
        lambda params, comm: DistributedFusedLamb(params, comm=comm, **replicas),
        lambda params: DistributedFusedLamb(params, comm=alone[rank], epsilon=0.1),
    )

    # In bf16, 256 + 1 + 1 would be 256.
    weight = torch.nn.Parameter(torch.zeros(50_000, dtype=torch.bfloat16))
    weight.grad = torch.full_like(weight, 256 if rank == 0 else 1)
    optimizer = FusedAdam([weight], betas=(0, 0), comm=world)
    optimizer.step()
    torch.testing.assert_close(optimizer.read_state(weight, "exp_avg"), torch.full((50_000,), 86.0))

    block, gradient = torch.zeros(20_000), torch.full((20_000,), 1.0 + rank)
    group = fusestep.Group("g", fusestep.Sgd(lr=1))
    group.add("block", block, gradient, piece=fusestep.Piece([20_000]))
    fusestep.Optimizer([group], sharding=fusestep.Sharding(world, reduction="sum")).step()
    assert (block == -6).all()
    assert calls["batch_isend_irecv"] > 0

    def run(overlap, resumes):
        """The ranks differ in which gradients they form, and reduce a loss around each step."""
        params = parameters()
        optimizer = FusedAdam(params, comm=world, overlap=overlap)
        for step in range(3):
            optimizer.zero_grad()
            if rank != step:
                backward(params, 10 * step + rank)
            for work in optimizer.step, lambda: None:
                dist.all_reduce(loss := torch.tensor([1.0 + rank]))
                assert loss.item() == 6
                work()
            if resumes and step == 0:
                optimizer.save(folder / "run.h5")
                params = parameters(1)
                optimizer = FusedAdam(params, comm=world, overlap=overlap)
                optimizer.load(folder / "run.h5")
        return [param.detach() for param in params]

    expected = run(overlap=False, resumes=False)
    torch.testing.assert_close(run(overlap="weights", resumes=True), expected, rtol=0, atol=0)


def loses_a_rank(rank, group, way):
    use_collectives()
    params = parameters()
    optimizer = FusedAdam(params, comm=group, overlap="weights")
    backward(params, rank)
    optimizer.step()
    if rank == 1 and way == "dies":
        os._exit(3)
    if rank == 1 and way == "raises":
        raise ValueError("a bad batch")
    if rank == 1:
        time.sleep(600)
    optimizer.step()


def drops_the_optimizer(rank):
    """On the host's own way, rank 1 dies once all have stepped, before it has sent its weights."""
    params = parameters()
    views, before = [param.detach() for param in params], tensors(0)
    all_have_stepped, transmit = threading.Event(), _process_group.GroupRanks.transmit

    def transmit_until_updated(*arguments):
        is_updated = not all(map(torch.equal, views, before))
        if is_updated and threading.current_thread() is not threading.main_thread():
            all_have_stepped.wait()
            os._exit(3)
        transmit(*arguments)

    optimizer = FusedAdam(params, comm=dist.group.WORLD, overlap="weights")
    if rank == 1:
        _process_group.GroupRanks.transmit = transmit_until_updated
    backward(params, rank)
    optimizer.step()
    dist.barrier()
    all_have_stepped.set()
    del optimizer
    gc.collect()
    params[0].sum()


@pytest.fixture
def start_job(tmp_path):
    jobs = []

    def start(name, seconds=200):
        for rank in range(RANKS):
            command = [sys.executable, __file__, name, str(rank), tmp_path, str(seconds)]
            jobs.append(subprocess.Popen(command, stderr=subprocess.PIPE))
        return jobs

    yield start
    for each in jobs:
        each.kill()
        each.communicate()


def ends(process):
    said = process.communicate(timeout=200)[1].decode()
    return process.returncode, said


def test_the_groups_own_collectives_carry_the_buckets(start_job):
    with ThreadPoolExecutor(RANKS) as pool:
        results = list(pool.map(ends, start_job("trains")))
    assert [status for status, _ in results] == [0] * RANKS, "\n".join(said for _, said in results)


@pytest.mark.parametrize("way", ["dies", "raises", "stalls"])
def test_a_lost_rank_ends_the_job_with_a_message(start_job, way):
    jobs = start_job(way, seconds=5 if way == "stalls" else 600)
    for status, said in ends(jobs[0]), ends(jobs[2]):
        assert status == 1
        assert "fusestep.Error: the process group failed" in said
    if way == "raises":
        assert "a bad batch" in ends(jobs[1])[1]


def test_weights_that_never_came_are_refused_after_their_optimizer_is_gone(start_job):
    status, said = ends(start_job("drops")[0])
    assert status == 1
    assert "params[0].sum()" in said
    assert "has left, or did not answer" in said


def addresses_chosen(monkeypatch, routes):
    """`routes` gives, for each rank, its machine and its address towards each host."""
    store, local = dist.HashStore(), threading.local()
    monkeypatch.setenv("MASTER_ADDR", "first")
    monkeypatch.setattr(_gloo.socket, "gethostname", lambda: local.machine)
    monkeypatch.setattr(_gloo, "_address_towards", lambda host: local.towards.get(host))

    def choose(route):
        local.machine, local.towards = route
        try:
            return _gloo.own_address(store, len(routes))
        except fusestep.Error as error:
            return str(error)

    with ThreadPoolExecutor(len(routes)) as pool:
        return list(pool.map(choose, routes))


def test_gloo_never_listens_on_loopback_across_machines(monkeypatch):
    assert addresses_chosen(monkeypatch, [("first", {}), ("first", {})]) == [None, None]
    # The first machine's own name leads it to loopback.
    routes = [("first", {"of second": "of first"}), ("second", {"first": "of second"})]
    assert addresses_chosen(monkeypatch, routes) == ["of first", "of second"]
    for text in addresses_chosen(monkeypatch, [("first", {}), ("second", {})]):
        assert "GLOO_SOCKET_IFNAME" in text


def test_loopback_is_no_address():
    assert _gloo._address_towards("127.0.0.1") is None


if __name__ == "__main__":
    name, rank, folder = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
    choose_gpu(rank)
    with process_group(folder, rank, RANKS), on_device():
        if name == "trains":
            trains(rank, folder)
        elif name == "drops":
            with torch.device("cpu"):
                drops_the_optimizer(rank)
        else:
            # A first optimizer imports much of PyTorch, which a short limit would cut off.
            FusedAdam(parameters()).step()
            dist.barrier()
            loses_a_rank(rank, dist.new_group(timeout=timedelta(seconds=int(sys.argv[4]))), name)
