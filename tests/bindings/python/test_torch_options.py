# SPDX-License-Identifier: Apache-2.0
"""SGD, Muon, averages, PyTorch's keywords, and tensors whose memory is not their value."""

import copy
from functools import partial

import pytest
import torch
from torch.nn import Parameter
from torch.optim import SGD, Adam, AdamW
from twins import Lamb, Lion, assert_same, give_gradients, holds, ones, parameters, train

import fusestep
from fusestep import Average
from fusestep.torch import (
    DistributedFusedLamb,
    FusedAdam,
    FusedLion,
    FusedLionBuilder,
    FusedMuon,
    FusedSGD,
    multi_tensor_lion,
)

CLASSES = [FusedAdam, FusedLion, DistributedFusedLamb, partial(FusedSGD, momentum=0.5), FusedMuon]


class Muon(torch.optim.Optimizer):
    """Jordan et al., 2024, with the defaults of torch.optim.Muon, but not in bf16."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            m = self.state[p]["m"] = 0.95 * self.state[p].get("m", 0) + 0.05 * p.grad
            x = (0.05 * p.grad + 0.95 * m).flatten(1)
            x = x / x.norm()
            for _ in range(5):
                a = x @ x.T
                x = 3.4445 * x + (-4.775 * a + 2.0315 * a @ a) @ x
            lr, (rows, columns) = self.defaults["lr"], x.shape
            p -= lr * (0.1 * p + max(1, rows / columns) ** 0.5 * x.view_as(p))


def test_muon_takes_the_matrices_and_adamw_the_rest():
    ours, theirs = parameters(torch.float64), parameters(torch.float64)
    extra = [parameters(torch.float64, [(4, 3)]) for _ in "ab"]
    plain = {"use_muon": False, "lr": 0.1, "betas": (0.5, 0.6), "eps": 0.01}
    fused = FusedMuon([{"params": ours}, {"params": extra[0]} | plain], lr=0.02)
    muon = Muon([p for p in theirs if p.ndim > 1], lr=0.02)
    others = [{"params": [p for p in theirs if p.ndim < 2]}, {"params": extra[1]} | plain]
    adamw = AdamW(others, lr=0.02, weight_decay=0.1)
    train([fused, muon, adamw], [ours + extra[0], theirs + extra[1]], range(4), 1e-10)
    assert_same([fused.state[ours[3]]["momentum_buffer"]], [muon.state[theirs[3]]["m"]])
    assert fused.param_groups[0]["step"] == 4


def test_sgd_gets_a_buffer_only_with_momentum_and_takes_pytorchs_state():
    models = [parameters(), parameters()]
    optimizers = [FusedSGD(models[0], 0.1, dampening=0.5), SGD(models[1], 0.1, dampening=0.5)]
    train(optimizers, models, range(2))
    assert optimizers[0].state[models[0][3]].keys() == {"step"}
    for optimizer in optimizers:
        optimizer.param_groups[0]["momentum"] = 0.9
    train(optimizers, models, range(2, 4))
    optimizers[0] = FusedSGD(models[0])
    optimizers[0].load_state_dict(optimizers[1].state_dict())
    train(optimizers, models, range(4, 6))


def test_the_lion_builder():
    builder = FusedLionBuilder()
    assert (builder.NAME, builder.is_compatible()) == ("fused_lion", True)
    assert builder.load().multi_tensor_lion is multi_tensor_lion


@pytest.mark.parametrize("make", CLASSES)
def test_maximize_climbs_the_negated_gradient_in_its_own_group_only(make):
    ours, theirs = parameters(), parameters()
    groups = [{"params": ours[:4], "maximize": True}, {"params": ours[4:]}]
    first, second = make(groups, foreach=True), make(theirs, fused=True)
    for step in range(3):
        give_gradients(step, ours, theirs)
        for param in theirs[:4]:
            param.grad.neg_()
        first.step()
        second.step()
    assert_same(ours, theirs, 0)


def test_a_group_chooses_its_kind_of_decay_and_a_loaded_state_keeps_it():
    ours, theirs = parameters(), parameters()
    groups = [{"params": ours[:4], "decoupled_weight_decay": True}, {"params": ours[4:]}]
    fused = FusedAdam(groups, weight_decay=0.5, decoupled_weight_decay=False)
    optimizers = [fused, AdamW(theirs[:4], weight_decay=0.5), Adam(theirs[4:], weight_decay=0.5)]
    train(optimizers, [ours, theirs], range(3))
    optimizers[0] = FusedAdam(ours[4:])
    saved = copy.deepcopy(optimizers[2].state_dict())
    saved["param_groups"][0]["decoupled_weight_decay"] = False  # as PyTorch 2.7 and later have it
    optimizers[0].load_state_dict(saved)
    train(optimizers[::2], [ours[4:], theirs[4:]], range(3, 6))


def test_amsgrad_can_be_switched_on():
    param = ones(1)
    optimizer = FusedAdam([param], lr=0.1)
    optimizer.step()
    optimizer.param_groups[0]["amsgrad"] = True
    optimizer.step()
    assert holds(optimizer.state[param]["max_exp_avg_sq"], 0.001999) and holds(param, 0.8)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda p: FusedAdam(p, 0.1, (0.5, 0.9)), r"bias_correction is \(0.5, 0.9\)"),
        (lambda p: FusedAdam(p, 0.1, True, (0.5, 0.9), 1e-8, 0.01), "adam_w_mode is 0.01"),
        (lambda p: FusedAdam(p, adam_w_mode=False, decoupled_weight_decay=True), "contradicts"),
        (lambda p: FusedAdam([{"params": p, "differentiable": True}]), "differentiable"),
        (lambda p: FusedAdam([{"params": p, "step": -1}]), "expected a count"),
        (lambda p: FusedAdam(p, average=0.999), "expected a fusestep.Average"),
        (lambda p: FusedLion([{"params": p, "decoupled_weight_decay": False}]), "no other form"),
        (lambda p: DistributedFusedLamb([{"params": p, "amsgrad": True}]), "no other form"),
        (lambda p: FusedSGD(p, nesterov=True), "requires a momentum"),
        (lambda p: FusedMuon(p, adjust_lr_fn="other"), "match_rms_adamw"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(make, words):
    with pytest.raises(ValueError, match=words):
        make(parameters())


@pytest.mark.parametrize(("ours", "theirs"), [(FusedLion, Lion), (DistributedFusedLamb, Lamb)])
def test_a_complex_parameter_is_two_reals(ours, theirs, tmp_path):
    pair = parameters(torch.float64, [(5, 2)])
    param = Parameter(torch.view_as_complex(pair[0].detach().clone()))
    optimizers = [ours([param]), theirs(pair)]
    for step in range(3):
        give_gradients(step, pair)
        param.grad = torch.view_as_complex(pair[0].grad).conj().clone().conj()
        for optimizer in optimizers:
            optimizer.step()
        optimizers[0].save(tmp_path / "run.h5")
        optimizers[0] = ours([param])
        optimizers[0].load(tmp_path / "run.h5")
    assert_same([torch.view_as_real(param)], pair, 1e-13)


@pytest.mark.parametrize(
    "gradient_of",
    [
        lambda p: torch.autograd.grad(torch.sgn(p).sum(), p)[0],
        lambda p: torch.full_like(p, 2)._neg_view(),
        lambda p: p.detach(),
    ],
    ids=["zero", "negated", "the weight itself"],
)
def test_a_gradient_whose_memory_cannot_be_used(gradient_of):
    models = [parameters(shapes=[(7,)]) for _ in "ab"]
    optimizers = [FusedAdam(models[0], weight_decay=0.0), Adam(models[1])]
    train(optimizers, models, range(2))
    for optimizer, (param,) in zip(optimizers, models, strict=True):
        param.grad = gradient_of(param)
        optimizer.step()
    assert_same(*models)


def test_the_stateless_functions_resolve_a_lazy_gradient_and_refuse_lazy_state():
    weight, moment, negated = torch.ones(2), torch.zeros(2), torch.ones(2)._neg_view()
    multi_tensor_lion(64, None, [[negated], [weight], [moment]], 0.5, 0.9, 0.99, 1, 0.0)
    assert holds(weight, 1.5)
    with pytest.raises(fusestep.Error, match="lazy view"):
        multi_tensor_lion(64, None, [[moment], [weight], [negated]], 0.5, 0.9, 0.99, 1, 0.0)


@pytest.mark.parametrize("make", CLASSES)
@pytest.mark.parametrize(
    ("dtype", "master"),
    [(torch.float32, False), (torch.float16, True), (torch.bfloat16, "remainder")],
)
def test_every_class_keeps_an_average_and_swaps_it_in(make, dtype, master):
    params = parameters(dtype, [(3, 4), (5,)])
    optimizer = make(params, lr=0.1, master_weights=master, average=Average(decay=0.75))
    expected = [param.detach().double() for param in params]
    for step, decay in enumerate([0.75, 0.75, 0.5]):
        optimizer.param_groups[0]["average"] = Average(decay=decay)
        train([optimizer], [params], [step])
        for mean, param in zip(expected, params, strict=True):
            exact = optimizer.read_state(param, "master_param") if master else param.detach()
            mean.lerp_(exact.double(), 1 - decay)
    assert_same([optimizer.state[param]["average"] for param in params], expected)

    before = optimizer.state_dict()["state"], [param.detach().clone() for param in params]
    optimizer.swap_averages()
    assert_same(params, expected, 2e-6 if dtype == torch.float32 else torch.finfo(dtype).eps)
    for refused in optimizer.step, optimizer.state_dict:
        with pytest.raises(fusestep.Error, match="swapped in"):
            refused()
    params[0].data = params[0].data.clone()
    optimizer.swap_averages()
    after = optimizer.state_dict()["state"], [param.detach() for param in params]
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_a_scaler_skips_by_itself_as_accelerate_expects_and_the_report_says_so(device):
    param = ones(2)
    optimizer, scaler = FusedSGD([param], lr=1.0), torch.amp.GradScaler(device, 4.0)
    calls = []
    optimizer.register_step_pre_hook(lambda *_: calls.append(1))
    for gradient, is_applied in (4.0, True), (torch.inf, False), (2.0, True):
        scaler.scale(torch.ones(()))
        param.grad.fill_(gradient)
        scaler.step(optimizer)
        scaler.update()
        assert optimizer.report().applied == is_applied
    assert len(calls) == 2 and holds(param, -1)
