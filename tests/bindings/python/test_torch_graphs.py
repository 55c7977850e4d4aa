# SPDX-License-Identifier: Apache-2.0
"""Steps in PyTorch's graphs: real ones on a GPU, and a stand-in on the CPU."""

from contextlib import contextmanager

import pytest
import torch
from torch.nn import Parameter
from twins import assert_same

import fusestep
from fusestep.torch import DistributedFusedLamb, FusedAdam, FusedLion, _tensors, multi_tensor_lion

HAS_GPU = _tensors.is_served(torch.device("cuda")) and torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")


class RecordedHandle:
    """Holds back the calls that only enqueue, as a graph does. Any other would end a capture."""

    SETTERS = "set_rule", "set_maximize", "set_clip_norm", "bind_learning_rate"
    ENQUEUED = "step", "borrow_gradients", *SETTERS

    def __init__(self, handle):
        self.handle, self.calls = handle, []

    def __getattr__(self, name):
        assert name in self.ENQUEUED, f"{name} would break the capture"
        return lambda *arguments: self.calls.append((getattr(self.handle, name), arguments))

    def replay(self):
        for call, arguments in self.calls:
            call(*arguments)


@contextmanager
def capture(optimizer):
    """Yields a graph of the optimizer's calls."""
    if HAS_GPU:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            yield graph
        return
    library = optimizer._engine.library if optimizer._engine else None
    graph = RecordedHandle(library and library._handle)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_tensors, "is_capturing", lambda _: True)
        for name in "__float__", "item":
            patch.setattr(torch.Tensor, name, lambda _: pytest.fail("the host read a tensor"))
        if library:
            patch.setattr(library, "_handle", graph)
        yield graph


def tensor(values):
    return torch.tensor(values, device=DEVICE)


def parameter(gradient=1.0):
    param = Parameter(tensor([1.0, 2.0]))
    param.grad = torch.full_like(param, gradient)
    return param


def test_replays_follow_a_tensor_rate_and_loss_scale():
    ours, theirs = parameter(), parameter()
    rate, scale = tensor(0.1), tensor(1.0)
    optimizer = FusedAdam([ours], lr=rate, weight_decay=0.1, capturable=True)
    optimizer.set_loss_scale(scale)
    reference = torch.optim.AdamW([theirs], lr=0.1, weight_decay=0.1)
    optimizer.step()
    reference.step()
    with capture(optimizer) as graph:
        optimizer.step()

    for step in range(1, 5):
        rate.fill_(0.1 / step)
        scale.fill_(4.0**step)
        ours.grad.fill_(step * 4.0**step)
        graph.replay()
        reference.param_groups[0]["lr"] = 0.1 / step
        theirs.grad.fill_(step)
        reference.step()
        state, expected = optimizer.state[ours], reference.state[theirs]
        assert_same([ours, state["exp_avg"]], [theirs, expected["exp_avg"]])
        assert state["step"] == step + 1

    ours.grad.fill_(torch.inf)
    graph.replay()
    assert_same([ours], [theirs])
    assert optimizer.report().skips == 1


def test_replays_follow_a_scheduler_and_a_scale_given_as_a_number():
    param = parameter(8.0)
    optimizer = FusedLion([param], lr=tensor(1.0), betas=(0.0, 0.0))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.set_loss_scale(2.0)
    optimizer.step()
    with capture(optimizer) as graph:
        optimizer.step()
    for _ in range(2):
        scheduler.step()
        optimizer.set_loss_scale(8.0)
        graph.replay()
    assert param.tolist() == [1 - 1.75, 2 - 1.75]
    assert optimizer.state[param]["exp_avg"].tolist() == [1, 1]


def test_a_graph_and_plain_steps_each_keep_their_rate_and_gradient():
    param = parameter()
    of_graph, other = param.grad, tensor([-1.0, 1.0])
    optimizer = FusedLion([param], lr=1.0, betas=(0.0, 0.0))
    optimizer.step()
    with capture(optimizer) as graph:
        optimizer.step()
    optimizer.param_groups[0]["lr"], param.grad = 100.0, other
    for _ in range(2):
        optimizer.step()
        graph.replay()
    assert of_graph.tolist() == [1, 1]
    assert param.tolist() == [1 - 3 + 200, 2 - 3 - 200]


def with_scheduler(optimizer):
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    return optimizer


def with_scale(optimizer):
    optimizer.set_loss_scale(2.0)
    return optimizer


def with_cycles(optimizer):
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
    optimizer.param_groups[0]["lr"] = tensor(0.1)
    return optimizer


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda p: with_scheduler(FusedAdam(p, capturable=True)), "changing lr"),
        (lambda p: FusedAdam(p, lr=tensor(0.5).half()), "changing lr"),
        (lambda p: FusedAdam(p, betas=(tensor(0.5), tensor(0.5))), "betas"),
        (lambda p: with_cycles(FusedAdam(p)), "cycling momentum"),
        (lambda p: with_scale(DistributedFusedLamb(p, gradient_accumulation_steps=2)), "accumul"),
    ],
)
def test_what_a_replay_would_miss_is_refused_before_it_enters_the_graph(make, cause):
    param = parameter()
    optimizer = make([param])
    optimizer.step()
    before = param.tolist(), optimizer.report()
    with capture(optimizer) as graph, pytest.raises(fusestep.Error, match=cause):
        optimizer.step()
    graph.replay()
    assert (param.tolist(), optimizer.report()) == before


def test_a_step_that_would_allocate_state_is_refused():
    optimizer = FusedAdam([parameter()], capturable=True)
    for _ in "the first step", "a new group's":
        with capture(optimizer), pytest.raises(fusestep.Error, match="first step"):
            optimizer.step()
        optimizer.step()
        optimizer.add_param_group({"params": [parameter()]})


def test_replays_use_the_live_state_and_refuse_to_miss_another_tensor():
    param = parameter()
    optimizer = FusedLion([param], betas=(0.5, 0.5))
    optimizer.step()
    optimizer.state[param]["exp_avg"] = moment = tensor([5.0, 5.0])
    with capture(optimizer), pytest.raises(fusestep.Error, match="edit"):
        optimizer.step()
    optimizer.step()
    with capture(optimizer) as graph:
        optimizer.step()
    graph.replay()
    assert moment.tolist() == [2, 2]
    moment.zero_()
    graph.replay()
    assert (moment.tolist(), optimizer.state[param]["step"]) == ([0.5, 0.5], 4)


def test_an_edit_of_a_copy_that_would_undo_a_replay_is_refused():
    param = Parameter(torch.ones(4096, device=DEVICE))
    param.grad = torch.ones_like(param)
    optimizer = FusedLion([param], betas=(0.5, 0.5), moments="int8")
    optimizer.step()
    with capture(optimizer) as graph:
        optimizer.step()
    graph.replay()
    assert optimizer.state[param]["exp_avg"].unique().tolist() == [0.75]
    optimizer.state[param]["exp_avg"].zero_()
    graph.replay()
    with pytest.raises(fusestep.Error, match="undo those replays"):
        optimizer.state_dict()
    assert optimizer.state[param]["exp_avg"].unique().tolist() == [0.875]


def test_the_stateless_functions_allocate_only_for_their_first_call(monkeypatch):
    lists = [[tensor([1.0] * size) for size in (3, 9000)] for _ in range(3)]
    multi_tensor_lion(64, None, lists, 0.25, 0.9, 0.99, 1, 0.0)
    monkeypatch.setattr(torch, "empty", lambda *_, **__: pytest.fail("it allocated"))
    multi_tensor_lion(64, None, lists, 0.25, 0.9, 0.99, 2, 0.0)
    assert [weight.unique().tolist() for weight in lists[1]] == [[0.5], [0.5]]
