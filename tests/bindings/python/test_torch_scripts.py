# SPDX-License-Identifier: Apache-2.0
"""What a script relies on when it changes only its import, and when it saves all that it has."""

import inspect
import random
from functools import partial

import h5py
import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from twins import assert_same, give_gradients, holds, ones, parameters, train

import fusestep
import fusestep.torch as ours
from fusestep.torch import AdamW, FusedAdam, FusedMuon, FusedSGD

CLASSES = [
    *(ours.Adam, AdamW, FusedAdam, ours.DistributedFusedLamb, FusedMuon),
    *(partial(FusedSGD, momentum=0.5), ours.FusedScheduleFreeAdamW),
    partial(ours.FusedLion, betas=(0.9, 0.5)),
]


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.1, "amsgrad": True, "maximize": True}])
def test_the_twins_are_pytorchs_classes(name, options):
    kinds = getattr(ours, name), getattr(torch.optim, name)
    own, theirs = (inspect.signature(kind).parameters for kind in kinds)
    forms = [[(p.name, p.default, p.kind) for p in each.values()] for each in (own, theirs)]
    assert forms[0][: len(theirs)] == forms[1]

    models = [parameters(), parameters()]
    optimizers = [kind(model, **options) for kind, model in zip(kinds, models, strict=True)]
    train(optimizers, models, range(3))
    saved = [optimizer.state_dict() for optimizer in optimizers]
    for each in saved:
        each["param_groups"][0].pop("decoupled_weight_decay", None)  # new in PyTorch 2.7
    assert saved[0]["param_groups"] == saved[1]["param_groups"]
    torch.testing.assert_close(saved[0]["state"], saved[1]["state"], check_device=False)


def test_adamw_refuses_a_state_with_the_other_decay():
    saved = ours.Adam([ones(1)], weight_decay=0.1).state_dict()
    with pytest.raises(ValueError, match="decoupled_weight_decay is False"):
        AdamW([ones(1)]).load_state_dict(saved)


@pytest.mark.parametrize("make", CLASSES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_move_as_fp32_ones_by_default(make, dtype):
    narrow, wide = ones(3, dtype), ones(3)
    optimizers = make([narrow], lr=1e-4), make([wide], lr=1e-4)
    for _ in range(100):
        for optimizer in optimizers:
            optimizer.step()
    assert wide.max() < 0.995
    assert torch.equal(optimizers[0].read_state(narrow, "master_param"), wide)
    assert optimizers[0].state[narrow]["master_param"].itemsize == (
        4 if dtype is torch.float16 else 2
    )


def test_bounds_masks_and_norms():
    weight, bias = ones((2, 2)), ones(1)
    groups = [{"params": [("w", weight)]}, {"params": [("b", bias)], "lower_bound": 0.75}]
    optimizer = FusedSGD(groups, lr=1.0, lower_bound=-0.5)
    optimizer.step(gradient_multiplier=0.125)
    mask = torch.tensor([[True, False], [True, True]])
    optimizer.set_limits(weight, step_factor=mask, upper_bound=torch.tensor(-5.0))
    optimizer.set_limits(weight, upper_bound=None, lower_bound=torch.tensor([[-9.0], [0.0]]))
    optimizer.step(tensor_norms=True)
    assert weight.tolist() == [[-0.125, 0.875], [0, 0]] and bias.tolist() == [0.75]
    assert optimizer.report().tensor_norms["b"].update == 0.125
    mask[0, 1] = True
    optimizer.step()
    assert weight.tolist() == [[-0.5, -0.125], [0, 0]]
    with pytest.raises(fusestep.Error, match=r"step_factor.*broadcasts to \(2, 2\)"):
        optimizer.set_limits(weight, step_factor=torch.ones(3))


def test_a_seed_chooses_the_random_rounding():
    def rounded(seed):
        param = ones(500, torch.bfloat16)
        FusedSGD([param], master_weights="stochastic_rounding", seed=seed).step()
        return param.tolist()

    assert rounded(1) == rounded(1) != rounded(2)


@pytest.mark.parametrize("make", CLASSES)
def test_what_a_group_cannot_have_is_refused(make):
    with pytest.raises(ValueError, match=r"max_grad_norm=1.*give it to the optimizer"):
        make([{"params": [ones(1)], "max_grad_norm": 1}])
    with pytest.raises(TypeError, match="'max_norm'"):
        make([ones(1)], max_norm=1)


def test_an_error_of_the_library_has_pytorchs_names(tmp_path):
    optimizer = AdamW([("first_moment", param := ones(1))])
    optimizer.step()
    optimizer.state[param]["exp_avg_sq"].fill_(torch.inf)
    with pytest.raises(fusestep.Error, match=r'(?=.*"first_moment")(?=.*exp_avg_sq)'):
        optimizer.save(tmp_path / "run.h5")


@pytest.mark.parametrize("kind", [lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR])
@pytest.mark.parametrize("make", CLASSES)
def test_a_scheduler_cycles_the_momentum_of_every_group(make, kind):
    def run(most):
        params = parameters(shapes=[(14, 13), (150,), (13, 13)])
        optimizer = make([{"params": params[:2]}, {"params": params[2:], "use_muon": False}])
        span = {"total_steps": 9} if kind is lr_scheduler.OneCycleLR else {"base_lr": 0.01}
        schedule = kind(optimizer, max_lr=0.1, base_momentum=0.3, max_momentum=most, **span)
        for step in range(4):
            train([optimizer], [params], [step])
            schedule.step()
        return params

    assert not any(map(torch.equal, run(0.4), run(0.95)))


def test_a_compiled_step_traces_nothing_of_ours():
    models, graphs = [parameters(), parameters()], []
    fused, peer = AdamW(models[0]), torch.optim.AdamW(models[1])
    step = torch.compile(fused.step, backend=lambda graph, _: graphs.append(graph) or graph)
    try:
        for number in range(3):
            give_gradients(number, *models)
            step()
            peer.step()
    finally:
        torch.compiler.reset()
    assert_same(*models)
    assert not graphs


class Layers(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.a, self.b, self.norm = nn.Linear(70, 70), nn.Linear(70, 70), nn.BatchNorm1d(70)
        self.calls = 0

    def forward(self, inputs):
        self.calls += 1
        return self.norm(self.b(self.a(inputs).tanh())).sin().sum() / self.calls

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]

    def state_dict(self, **keywords):
        return super().state_dict(**keywords) | {"_metadata": {"made by": lambda: None}}


def fit(model, optimizer, steps, *schedules):
    for step in steps:
        optimizer.zero_grad()
        model(torch.randn(4, 70, generator=torch.Generator().manual_seed(step))).backward()
        optimizer.step()
        for schedule in schedules:
            schedule.step()


def in_reverse(model):
    return list(model.parameters())[::-1]


def compiled_names(model):
    return torch.compile(model).named_parameters()


@pytest.mark.parametrize("at_save", [nn.Module.parameters, compiled_names])
@pytest.mark.parametrize("at_load", [in_reverse, nn.Module.named_parameters])
def test_a_script_resumes_to_the_bit_however_it_lists_its_parameters(tmp_path, at_save, at_load):
    def start(seed, listed):
        model = Layers(seed)
        optimizer = AdamW(listed(model), moments="int8")
        return model, optimizer, lr_scheduler.MultiStepLR(optimizer, [1, 3], np.float64(0.5))

    model, optimizer, schedule = start(0, at_save)
    fit(model, optimizer, range(2), schedule)
    values = {"schedule": schedule.state_dict(), "random": random.getstate(), "none": None}
    values |= {"bytes": bytes(range(256)) * 500, "text": "torch.save;base64,", "epoch": 3}
    optimizer.save(tmp_path / "run.h5", model=model, values=values)
    fit(model, optimizer, range(2, 5), schedule)

    other, resumed, schedule = start(1, at_load)
    with pytest.raises(fusestep.Error, match=r"running_mean.*pass model"):
        resumed.load(tmp_path / "run.h5")
    loaded = resumed.load(tmp_path / "run.h5", model=other).values
    assert {name: loaded[name] for name in values} == values
    schedule.load_state_dict(loaded["schedule"])
    fit(other, resumed, range(2, 5), schedule)
    assert_same([*other.parameters(), *other.buffers()], [*model.parameters(), *model.buffers()], 0)


def test_names_match_across_wrappers_without_a_model(tmp_path):
    first, second = Layers(0), Layers(1)
    AdamW(compiled_names(nn.DataParallel(first))).save(tmp_path / "run.h5")
    AdamW(list(second.named_parameters())[::-1]).load(tmp_path / "run.h5")
    assert_same(second.parameters(), first.parameters(), 0)


def test_a_value_that_could_not_be_loaded_is_refused_at_the_save(tmp_path):
    with pytest.raises(fusestep.Error, match=r'"hook".*could not read'):
        AdamW([ones(1)]).save(tmp_path / "run.h5", values={"hook": [random.Random()]})
    assert not list(tmp_path.iterdir())


def test_averages_are_exported_while_they_are_swapped_in(tmp_path):
    param = ones(2)
    optimizer = FusedSGD([("w", param)], lr=0.5, average=fusestep.Average(decay=0.5))
    optimizer.step()
    optimizer.swap_averages()
    ours.export_weights(optimizer, tmp_path / "weights.h5")
    optimizer.swap_averages()
    with h5py.File(tmp_path / "weights.h5") as file:
        assert file["optimizers/optimizer/tensors/weight/w"][...].tolist() == [0.75, 0.75]
    assert holds(param, 0.5)
