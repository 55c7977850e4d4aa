# SPDX-License-Identifier: Apache-2.0
"""Steps in PyTorch's graphs: real ones on a GPU, and a stand-in on the CPU."""

import copy
import gc
import pickle
import weakref
from contextlib import contextmanager
from operator import delitem, ior, setitem

import pytest
import torch
from devices import ON_GPU
from torch import tensor
from torch.nn import Parameter
from torch.optim import lr_scheduler
from torch.utils._pytree import tree_map
from twins import assert_same

import fusestep
from fusestep import _native
from fusestep.torch import DistributedFusedLamb, FusedAdam, FusedLion, _tensors, multi_tensor_lion


class RecordedHandle:
    """Holds back the calls that only enqueue, as a graph does. Any other would end a capture."""

    SETTERS = "set_rule", "set_maximize", "set_clip_norm", "bind_learning_rate"
    ENQUEUED = "step", "borrow_gradients", *SETTERS

    def __init__(self, handle):
        self.handle, self.calls = handle and weakref.proxy(handle), []
        self.tables = handle and handle.tables

    def __getattr__(self, name):
        assert name in self.ENQUEUED, f"{name} would break the capture"
        return lambda *arguments: self.calls.append((name, arguments))

    def replay(self):
        """Like a real graph, it does not keep the library alive, and fails if that was freed."""
        for name, arguments in self.calls:
            if self.handle.tables == self.tables:
                getattr(self.handle, name)(*arguments)
            else:
                self.handle.had_stale_replay = True


class CapturedHandle:
    """What the library does about real graphs, which it cannot see here: once groups are added, a
    replay changes nothing, and the next report says so."""

    def __init__(self, handle):
        self.native, self.tables, self.had_stale_replay = handle, 0, False

    def __getattr__(self, name):
        return getattr(self.native, name)

    def add_groups(self, groups):
        self.native.add_groups(groups)
        self.tables += 1

    def report(self):
        if self.had_stale_replay:
            self.had_stale_replay = False
            raise fusestep.Error("an outdated graph was replayed")
        return self.native.report()


@contextmanager
def capture(optimizer):
    """Yields a graph of the optimizer's calls."""
    if ON_GPU:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            yield graph
        return
    library = optimizer._engine.library if optimizer._engine else None
    if library and not isinstance(library._handle, CapturedHandle):
        library._handle = CapturedHandle(library._handle)
    graph = RecordedHandle(library and library._handle)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_tensors, "is_capturing", lambda _: True)
        for name in "__float__", "item":
            patch.setattr(torch.Tensor, name, lambda _: pytest.fail("the host read a tensor"))
        if library:
            patch.setattr(library, "_handle", graph)
        yield graph


def captured_step(optimizer):
    optimizer.step()
    with capture(optimizer) as graph:
        optimizer.step()
    return graph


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
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.set_loss_scale(2.0)
    graph = captured_step(optimizer)
    for _ in range(2):
        scheduler.step()
        optimizer.set_loss_scale(8.0)
        graph.replay()
    assert param.tolist() == [1 - 1.75, 2 - 1.75]
    assert optimizer.state[param]["exp_avg"].tolist() == [1, 1]


def test_a_graph_and_plain_steps_take_the_assigned_rate_and_keep_their_gradients():
    param = parameter()
    of_graph, other = param.grad, tensor([-1.0, 1.0])
    optimizer = FusedLion([param], lr=tensor(1.0), betas=(0.0, 0.0))
    graph = captured_step(optimizer)
    param.grad = other
    for _ in range(2):
        for rate, step in (100.0, optimizer.step), (1.0, graph.replay):
            optimizer.param_groups[0]["lr"] = rate
            step()
    assert of_graph.tolist() == [1, 1]
    assert param.tolist() == [1 - 3 + 200, 2 - 3 - 200]


def lion(*params, lr=1.0):
    """Each of its steps takes `lr` off a parameter with a positive gradient."""
    return FusedLion([{"params": [param]} for param in params], lr=lr, betas=(0.0, 0.0))


@pytest.mark.parametrize(
    "assign",
    [
        lambda group: setitem(group, "lr", 0.25),
        lambda group: setitem(group, "lr", tensor([0.25], dtype=torch.float64, device="cpu")),
        lambda group: setitem(group, "lr", group["lr"] / 4),
        lambda group: group.update(lr=0.25, note="mine"),
        lambda group: ior(group, {"lr": 0.25}),
    ],
)
def test_an_assigned_rate_reaches_the_graphs_tensor(assign):
    param, rate = parameter(), tensor(1.0)
    optimizer = lion(param, lr=rate)
    graph = captured_step(optimizer)
    assign(optimizer.param_groups[0])
    graph.replay()
    assert optimizer.param_groups[0]["lr"] is rate
    assert param.tolist() == [1 - 1.25, 2 - 1.25]


@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        (lambda each: lr_scheduler.ReduceLROnPlateau(each, factor=0.5, patience=0), [1.0]),
        (lambda each: lr_scheduler.CosineAnnealingWarmRestarts(each, 3), []),
    ],
)
def test_replays_follow_schedulers_that_assign(make, arguments):
    ours, theirs = parameter(), parameter()
    optimizer, reference = FusedAdam([ours], lr=tensor(0.5)), torch.optim.Adam([theirs], lr=0.5)
    schedulers = make(optimizer), make(reference)
    graph = captured_step(optimizer)
    reference.step()
    for _ in range(5):
        for scheduler in schedulers:
            scheduler.step(*arguments)
        graph.replay()
        reference.step()
        assert_same([ours], [theirs])
    assert reference.param_groups[0]["lr"] < 0.5


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda group: setitem(group, "lr", 0.5), "lr.*with a tensor"),
        (lambda group: setitem(group, "lr", tensor(1.0)), "lr.*with a tensor"),
        (lambda group: setitem(group, "betas", (0.5, 0.5)), "betas"),
        (lambda group: setitem(group, "weight_decay", tensor(0.0)), "weight_decay"),
        (lambda group: setitem(group, "params", []), "params"),
        (lambda group: setitem(group, "step", 7), "set_step"),
        (lambda group: group.update(note="mine", weight_decay=0.5), "weight_decay"),
        (lambda group: group.setdefault("maximize", True), "maximize"),
        (lambda group: ior(group, {"moments": "int8"}), "moments"),
        (lambda group: group.pop("lr"), "lr"),
        (lambda group: delitem(group, "betas"), "betas"),
        (lambda group: group.clear(), "params"),
    ],
)
def test_a_change_that_replays_would_miss_is_refused(edit, words):
    param = parameter()
    optimizer = lion(param)
    graph = captured_step(optimizer)
    before = dict(group := optimizer.param_groups[0])
    with pytest.raises(fusestep.Error, match=f"would miss.*{words}"):
        edit(group)
    assert group == before
    graph.replay()
    optimizer.step()
    assert param.tolist() == [1 - 3, 2 - 3]


def test_a_rate_that_two_groups_share_is_not_assigned_through_one():
    optimizer = lion(parameter(), parameter(), lr=(rate := tensor(1.0)))
    captured_step(optimizer)
    with pytest.raises(fusestep.Error, match=r"group 1.*for each group"):
        optimizer.param_groups[1]["lr"] = 0.5
    optimizer.param_groups[1]["lr"] *= 0.25
    assert rate.item() == 0.25


def test_edits_that_a_group_cannot_see_are_reported_by_the_next_call():
    param, betas = parameter(), [0.0, 0.0]
    optimizer = FusedLion([param], lr=tensor(1.0), betas=betas)
    early = optimizer.param_groups[0]
    graph = captured_step(optimizer)
    early["lr"] = 0.25
    with pytest.raises(fusestep.Error, match="reference from before the capture"):
        optimizer.report()
    graph.replay()
    assert param.tolist() == [1 - 1.25, 2 - 1.25]

    betas[0] = 0.5
    with pytest.raises(fusestep.Error, match="would miss"):
        optimizer.step()
    optimizer.forget_graphs()
    early["lr"] = 2.0
    optimizer.step()
    assert param.tolist() == [1 - 3.25, 2 - 3.25]


def test_a_captured_group_is_a_dict_and_is_copied_as_a_plain_one():
    optimizer = lion(parameter())
    captured_step(optimizer)
    group = optimizer.param_groups[0]
    group.update(lr=1, betas=[0, 0], note="mine")
    assert isinstance(group, dict) and (group.pop("note"), group.get("note")) == ("mine", None)
    assert b"fusestep.torch._" not in pickle.dumps(optimizer)
    for other in (
        *(group.copy(), copy.copy(group), copy.deepcopy(group), group | {}),
        pickle.loads(pickle.dumps(optimizer)).param_groups[0],
    ):
        assert type(other) is dict and other.keys() == group.keys()
    assert type(optimizer.state_dict()["param_groups"][0]) is dict


def native(value):
    return value.native if isinstance(value, CapturedHandle) else value


def load_a_file(optimizer, path):
    other = lion(*optimizer.param_groups[0]["params"], lr=0.5)
    other.save(path)
    load = _native.load
    with pytest.MonkeyPatch.context() as patch:  # the extension takes no stand-in for its handle
        patch.setattr(_native, "load", lambda *arguments: load(*tree_map(native, arguments)))
        optimizer.load(path)


def rebuild(optimizer, _):
    optimizer.max_grad_norm = 100.0
    optimizer.step()


def replace_the_groups(optimizer, _):
    optimizer.param_groups = [dict(group) for group in optimizer.param_groups]
    optimizer.step()


@pytest.mark.parametrize(
    "change",
    [
        lambda optimizer, _: optimizer.forget_graphs(),
        lambda optimizer, _: optimizer.add_param_group({"params": [parameter()]}),
        lambda optimizer, _: optimizer.load_state_dict(optimizer.state_dict()),
        load_a_file,
        rebuild,
        replace_the_groups,
    ],
)
def test_an_outdated_graph_changes_nothing_and_is_reported(change, tmp_path):
    param = parameter()
    optimizer = lion(param)
    graph = captured_step(optimizer)
    change(optimizer, tmp_path / "run.h5")
    gc.collect()
    before = param.detach().clone()
    graph.replay()
    assert_same([param], [before], 0)
    with pytest.raises(fusestep.Error, match="graph"):
        optimizer.report()

    optimizer.param_groups[0]["lr"] = 0.25
    graph = captured_step(optimizer)
    graph.replay()
    assert_same([param], [before - 0.5], 0)


def test_the_memory_that_a_graph_reads_outlives_its_tensors():
    param, rate, scale = parameter(), tensor(1.0), tensor(1.0)
    optimizer = lion(param, lr=rate)
    optimizer.set_loss_scale(scale)
    captured_step(optimizer)
    read = param, param.grad, rate, scale, *optimizer.state[param].values()
    memories = [weakref.ref(each.untyped_storage()) for each in read]
    for each in read:
        each.data = each.data.clone()
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    gc.collect()
    assert all(memory() is not None for memory in memories)


def with_scheduler(optimizer):
    lr_scheduler.StepLR(optimizer, 1)
    return optimizer


def with_scale(optimizer):
    optimizer.set_loss_scale(2.0)
    return optimizer


def with_cycles(optimizer):
    lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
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
    graph = captured_step(optimizer)
    graph.replay()
    assert moment.tolist() == [2, 2]
    moment.zero_()
    graph.replay()
    assert (moment.tolist(), optimizer.state[param]["step"]) == ([0.5, 0.5], 4)


def test_replays_take_edits_of_narrow_state_and_leave_a_state_dict():
    param = Parameter(torch.ones(4096))
    param.grad = torch.ones_like(param)
    optimizer = FusedLion([param], betas=(0.5, 0.5), moments="int8")
    graph = captured_step(optimizer)
    graph.replay()
    saved = optimizer.state_dict()
    optimizer.state[param]["exp_avg"].zero_()
    graph.replay()
    assert optimizer.read_state(param, "exp_avg").unique().tolist() == [0.5]
    assert saved["state"][0]["exp_avg"].unique().tolist() == [0.75]


def test_the_stateless_functions_allocate_only_for_their_first_call(monkeypatch):
    lists = [[tensor([1.0] * size) for size in (3, 9000)] for _ in range(3)]
    multi_tensor_lion(64, None, lists, 0.25, 0.9, 0.99, 1, 0.0)
    monkeypatch.setattr(torch, "empty", lambda *_, **__: pytest.fail("it allocated"))
    multi_tensor_lion(64, None, lists, 0.25, 0.9, 0.99, 2, 0.0)
    assert [weight.unique().tolist() for weight in lists[1]] == [[0.5], [0.5]]
