# SPDX-License-Identifier: Apache-2.0
"""state_dict, pickling and HDF5 files of the drop-ins."""

import copy
import io
import pickle
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.nn import Parameter
from torch.optim import AdamW
from twins import Lamb, assert_same, give_gradients, holds, ones, parameters, train

import fusestep
from fusestep.torch import DistributedFusedLamb, FusedAdam, FusedLion, FusedMuon, FusedSGD

KINDS = {
    "amsgrad": (partial(FusedAdam, amsgrad=True, capturable=True), torch.float32),
    "masters": (partial(FusedAdam, master_weights=True), torch.float16),
    "remainders": (partial(FusedAdam, master_weights="remainder"), torch.bfloat16),
    "stochastic": (partial(FusedAdam, master_weights="stochastic_rounding"), torch.bfloat16),
    "int8": (partial(FusedAdam, moments="int8"), torch.float32),
    "bfloat16_moments": (partial(FusedAdam, moments="bfloat16"), torch.float32),
    "lion": (partial(FusedLion, max_grad_norm=1.0), torch.bfloat16),
    "sgd": (partial(FusedSGD, momentum=0.9, dampening=0.5, moments="int8"), torch.float32),
    "muon": (partial(FusedMuon, master_weights=True, maximize=True), torch.bfloat16),
    "average": (partial(FusedAdam, average=fusestep.Average(warmup=True)), torch.bfloat16),
    "lamb": (
        partial(DistributedFusedLamb, exclude_from_weight_decay_fn=lambda p: p.ndim < 2),
        torch.bfloat16,
    ),
}


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def copy_weights(source, target):
    with torch.no_grad():
        for a, b in zip(source, target, strict=True):
            b.copy_(a)


def resume_with_state_dict(make, first, model, tmp_path):
    other = parameters(model[0].dtype)
    second = make(other)
    second.load_state_dict(through_a_file(first.state_dict()))
    copy_weights(model, other)  # after the optimizer, which is the harder order
    return second, other


def resume_with_hdf5(make, first, model, tmp_path):
    other = parameters(model[0].dtype)
    second = make(other)
    first.save(tmp_path / "run.h5")
    second.load(tmp_path / "run.h5")
    return second, other


def resume_with_pickle(make, first, model, tmp_path):
    return pickle.loads(pickle.dumps((first, model)))


def resume_with_deepcopy(make, first, model, tmp_path):
    return copy.deepcopy((first, model))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "resume", [resume_with_state_dict, resume_with_hdf5, resume_with_pickle, resume_with_deepcopy]
)
def test_training_resumes_to_the_bit(kind, resume, tmp_path):
    make, dtype = KINDS[kind]
    model = parameters(dtype)
    first = make(model, lr=0.003)
    torch.optim.lr_scheduler.StepLR(first, 10)
    train([first], [model], range(3))
    second, other = resume(make, first, model, tmp_path)
    train([first, second], [model, other], range(3, 6), tolerance=0)
    a, b = first.state_dict(), second.state_dict()
    torch.testing.assert_close(a, b, rtol=0, atol=0)
    assert second.report().steps == 6


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize(("source", "target"), [(AdamW, FusedAdam), (FusedAdam, AdamW)])
def test_state_moves_to_and_from_adamw(source, target, amsgrad):
    models = [parameters(), parameters()]
    first = source(models[0], lr=0.01, betas=(0.8, 0.7), weight_decay=0.1, amsgrad=amsgrad)
    for step, absent in enumerate([{2, 3}, {3}, {3}]):
        give_gradients(step, models[0], absent=absent)
        first.step()
    copy_weights(*models)
    second = target(models[1])
    second.load_state_dict(through_a_file(first.state_dict()))
    train([first, second], models, range(3, 6))


@pytest.mark.parametrize("capturable", [False, True])
def test_state_moves_to_and_from_apexs_form(capturable):
    """Apex keeps two moments for each parameter, and one step count in each group."""
    models = [parameters(), parameters()]
    peer = AdamW(models[0], lr=0.01, weight_decay=0.1)
    train([peer], models[:1], range(3))
    group = {"lr": 0.01, "bias_correction": True, "betas": (0.9, 0.999), "eps": 1e-8}
    group |= {"weight_decay": 0.1, "params": list(range(len(models[0]))), "step": 3}
    if capturable:
        group |= {"lr": torch.tensor(0.01), "step": torch.tensor([3], dtype=torch.int32)}
    state = {
        index: {key: entry[key] for key in ("exp_avg", "exp_avg_sq")}
        for index, entry in peer.state_dict()["state"].items()
    }
    copy_weights(*models)
    fused = FusedAdam(models[1], capturable=capturable)
    fused.load_state_dict({"state": state, "param_groups": [group]})
    train([peer, fused], models, range(3, 5))

    saved = fused.state_dict()
    assert saved["param_groups"][0].keys() >= group.keys()
    torch.testing.assert_close(saved["param_groups"][0]["step"], group["step"] + 2)
    assert_same([saved["state"][3]["exp_avg_sq"]], [peer.state[models[0][3]]["exp_avg_sq"]])


def test_edits_to_the_state_are_taken_up_as_in_pytorch():
    models = [parameters(), parameters()]
    optimizers = [FusedAdam(models[0], weight_decay=0.01), AdamW(models[1])]
    assert not optimizers[0].state
    train(optimizers, models, range(2))
    for optimizer, model in zip(optimizers, models, strict=True):
        optimizer.state[model[2]]["exp_avg"].mul_(-3)
        optimizer.state[model[2]]["note"] = "mine"
        del optimizer.state[model[3]]
    train(optimizers, models, range(2, 4))
    for optimizer, model in zip(optimizers, models, strict=True):  # prune a parameter
        entry = optimizer.state.pop(model[5])
        model[5] = optimizer.param_groups[0]["params"][5] = Parameter(model[5].detach()[:9].clone())
        optimizer.state[model[5]] = {k: v[:9].clone() if v.ndim else v for k, v in entry.items()}
    train(optimizers, models, range(4, 6))
    assert optimizers[0].state[models[0][2]]["note"] == "mine"


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda s: s["state"][3].update(exp_avg=torch.ones(5)), r"exp_avg of .*shape \(33, 5\)"),
        (lambda s: s["state"][3].pop("exp_avg_sq"), "lacks"),
        (lambda s: s["state"][3].update(step=-1), "expected a count"),
        (lambda s: s["param_groups"][0].update(differentiable=True), "differentiable"),
        (lambda s: s["param_groups"][0]["params"].pop(), "match the size"),
    ],
)
def test_a_refused_state_dict_changes_nothing(damage, words):
    models = [parameters(), parameters()]
    optimizers = [FusedAdam(model) for model in models]
    train(optimizers, models, [0])
    saved = copy.deepcopy(optimizers[0].state_dict())
    train(optimizers, models, [1])
    damage(saved)
    with pytest.raises(ValueError, match=words):
        optimizers[0].load_state_dict(saved)
    train(optimizers, models, [2], tolerance=0)


def test_only_a_file_holds_an_open_window(tmp_path):
    make, model = partial(DistributedFusedLamb, gradient_accumulation_steps=2), parameters()
    first = make(model)
    first.set_loss_scale(4.0)
    train([first], [model], [0])
    with pytest.raises(fusestep.Error, match=r"use save\(path\)"):
        first.state_dict()
    second, other = resume_with_hdf5(make, first, model, tmp_path)
    train([first, second], [model, other], [1], tolerance=0)
    assert second.report() == first.report()
    assert second.report().applied


@pytest.mark.cpu(reason="share_memory_ moves nothing on a GPU")
def test_state_is_read_from_weights_that_have_moved():
    param = Parameter(torch.ones(100_000, dtype=torch.bfloat16))
    param.grad = torch.ones_like(param)
    fused = FusedAdam([param], lr=2**-12, master_weights="remainder")
    fused.step()
    param.share_memory_()
    master = fused.read_state(param, "master_param")
    assert_same([master], [torch.full_like(master, 1 - 2**-12)])


def test_pickles_name_no_private_module():
    lamb = DistributedFusedLamb(parameters(), exclude_from_weight_decay_fn=lambda p: True)
    group = fusestep.Group("g", fusestep.Adam()).add("w", torch.ones(1), None)
    data = pickle.dumps((lamb, group))
    assert b"fusestep._" not in data
    assert b"fusestep.torch._" not in data


def test_a_pickle_says_what_it_lost_and_refuses_to_be_newer():
    lamb = DistributedFusedLamb(parameters(), exclude_from_weight_decay_fn=lambda p: True)
    with pytest.raises(fusestep.Error, match="lost in pickling"):
        pickle.loads(pickle.dumps(lamb)).add_param_group({"params": parameters()})
    with pytest.raises(fusestep.Error, match="version 3, newer"):
        lamb.__setstate__(lamb.__getstate__() | {"fusestep_version": 3})


@pytest.mark.parametrize("form", ["pickle", "state_dict", "hdf5"])
def test_what_version_1_wrote_loads_for_good(form, device):
    """The files hold LAMB after steps 0 to 2 of the reference below."""
    shapes, folder = [(7,), (3, 2)], Path(__file__).parent
    expected = parameters(shapes=shapes)
    reference = Lamb([{"params": expected[:1], "weight_decay": 0}, {"params": expected[1:]}], 0.05)
    train([reference], [expected], range(3))

    saved = torch.load(folder / "version_1.pt", device, weights_only=False)
    model, fused = saved["model"], saved["pickle"]
    if form != "pickle":
        model = parameters(shapes=shapes) if form == "hdf5" else model
        fused = DistributedFusedLamb(model, exclude_from_weight_decay_fn=lambda p: p.ndim < 2)
    if form == "state_dict":
        fused.load_state_dict(saved["state_dict"])
    if form == "hdf5":
        fused.load(folder / "version_1.h5")
    train([fused, reference], [model, expected], range(3, 6))
    assert fused.report().steps == 6


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_partial_load_of_a_file_of_apexs_takes_the_groups_count(flatten, tmp_path):
    model = torch.nn.Linear(1, 1, bias=False)
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    moments = {"exp_avg": torch.ones(1, 1), "exp_avg_sq": torch.ones(1, 1)}
    saved = {"state": {"weight": moments}, "param_groups": [{"step": 5000, "params": ["weight"]}]}
    if flatten:
        saved = {f"state.weight.{key}": value for key, value in moments.items()}
        saved["param_groups.weight.step"] = 5000
    dcp.save(saved, checkpoint_id=tmp_path)

    optimizer = FusedAdam(model.parameters(), lr=1.0)
    loaded = get_optimizer_state_dict(model, optimizer, options=options)
    dcp.load(
        loaded, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True)
    )
    set_optimizer_state_dict(model, optimizer, loaded, options=options)
    model.weight.data.zero_()
    model.weight.grad = torch.ones(1, 1)
    optimizer.step()
    assert holds(model.weight, -((1 - 0.999**5001) ** 0.5))
    assert optimizer.param_groups[0]["step"] == optimizer.report().steps == 5001


def test_a_groups_count_that_went_stale_in_pytorch_is_passed_over():
    early, late = ones(1), ones(1)
    fused = FusedAdam([early])
    fused.step()
    fused.add_param_group({"params": [late]})
    fused.step()
    peer = AdamW([{"params": [early]}, {"params": [late]}])
    peer.load_state_dict(fused.state_dict())
    peer.step()
    fused.load_state_dict(peer.state_dict())
    assert [fused.state[param]["step"] for param in (early, late)] == [3, 2]


def test_a_state_dict_has_the_keys_of_version_1(device):
    """A new key would break old files: torch.distributed.checkpoint refuses any that lack it."""
    saved = torch.load(Path(__file__).parent / "version_1.pt", device, weights_only=False)
    fused = DistributedFusedLamb(saved["model"], fused=True)
    train([fused], [saved["model"]], [0])
    old, new = saved["state_dict"], fused.state_dict()
    assert new["param_groups"][0].keys() == old["param_groups"][0].keys()
    assert new["state"][0].keys() == old["state"][0].keys()


def test_a_file_gives_each_group_the_settings_of_its_tensors(tmp_path):
    def groups(w, b):
        return [{"params": [("w", w)], "lr": 0.1, "weight_decay": 0.5}, {"params": [("b", b)]}]

    first = FusedAdam(groups(ones(1), ones(1)), lr=0.01)
    first.step()
    first.save(tmp_path / "run.h5")
    w, b = ones(1), ones(1)
    second = FusedAdam([{"params": group["params"]} for group in reversed(groups(w, b))])
    second.load(tmp_path / "run.h5")
    second.step()
    assert holds(w, 0.7075) and holds(b, 0.98)
    second.load_state_dict(first.state_dict())
    assert [group["param_names"] for group in second.param_groups] == [["b"], ["w"]]


def test_two_groups_that_share_a_tensor_rate_each_load_their_own(tmp_path):
    def make():
        return FusedAdam([{"params": [ones(1)]}, {"params": [ones(1)]}], lr=torch.tensor(0.5))

    first, second = make(), make()
    for group, rate in zip(first.param_groups, (0.03125, 0.0625), strict=True):
        group["lr"] = torch.tensor(rate)
    first.save(tmp_path / "run.h5")
    second.load(tmp_path / "run.h5")
    assert [group["lr"].item() for group in second.param_groups] == [0.03125, 0.0625]


def test_a_rate_below_zero_is_refused_only_by_a_step(tmp_path):
    optimizer = FusedAdam([ones(1)])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10, anneal_strategy="linear")
    for _ in range(10):
        optimizer.step()
        schedule.step()
    rate = optimizer.param_groups[0]["lr"]
    assert rate < 0
    optimizer.save(tmp_path / "run.h5")
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.load(tmp_path / "run.h5")
    assert optimizer.param_groups[0]["lr"] == rate
    with pytest.raises(fusestep.Error, match="lr is -"):
        optimizer.step()


@pytest.mark.parametrize("way", ["state_dict", "pickle", "file", "new engine"])
def test_stochastic_rounding_resumes_to_the_bit(tmp_path, way):
    def start():
        param = Parameter((torch.arange(500) / 500 + 1).bfloat16())
        return FusedAdam([param], lr=1e-3, master_weights="stochastic_rounding")

    def train(optimizer):
        (param,) = optimizer.param_groups[0]["params"]
        for _ in range(3):
            param.grad = torch.ones_like(param)
            optimizer.step()
        return param

    unbroken, stopped, resumed = start(), start(), start()
    train(unbroken)
    param = train(stopped)
    if way == "state_dict":
        resumed.param_groups[0]["params"][0].data.copy_(param)
        resumed.load_state_dict(stopped.state_dict())
    elif way == "pickle":
        resumed = pickle.loads(pickle.dumps(stopped))
    elif way == "file":
        resumed.load(stopped.save(tmp_path / "run.h5").path)
    else:
        resumed, stopped.max_grad_norm = stopped, 1e9
    assert torch.equal(train(resumed), train(unbroken))
