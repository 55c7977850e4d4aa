# SPDX-License-Identifier: Apache-2.0
"""The drop-ins beside PyTorch's optimizers, step by step."""

import inspect
import weakref

import pytest
import torch
import twins
from torch.nn import Parameter
from torch.optim import Adam, AdamW, lr_scheduler
from twins import assert_same, give_gradients, parameters, train

import fusestep
from fusestep.torch import (
    DistributedFusedLamb,
    FusedAdam,
    FusedAdamBuilder,
    FusedLion,
    multi_tensor_adam,
    multi_tensor_lion,
)

SETTINGS = {"lr": 0.01, "weight_decay": 0.1}


def adam_pair(ours=None, theirs=None, **options):
    models = [ours or parameters(), theirs or parameters()]
    return [FusedAdam(models[0], **SETTINGS, **options), AdamW(models[1], **SETTINGS)], models


def positional_defaults(function):
    found = inspect.signature(function).parameters.values()
    return [(p.name, p.default) for p in found if p.kind is p.POSITIONAL_OR_KEYWORD][1:]


def test_signatures_are_upstreams():
    def apex(
        params,
        lr=1e-3,
        bias_correction=True,
        betas=(0.9, 0.999),
        eps=1e-8,
        adam_w_mode=True,
        weight_decay=0.0,
        amsgrad=False,
        capturable=False,
        master_weights=None,  # False in Apex
        set_grad_none=True,
    ): ...
    def deepspeed(params, lr=1e-3, betas=(0.9, 0.999), weight_decay=0.0, set_grad_none=True): ...

    assert positional_defaults(FusedAdam) == positional_defaults(apex)
    assert positional_defaults(FusedLion) == positional_defaults(deepspeed)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.float64, 1e-13)])
@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize("peer", [AdamW, Adam])
def test_adam(peer, amsgrad, dtype, tolerance):
    models = [parameters(dtype), parameters(dtype)]
    settings = SETTINGS | {"betas": (0.8, 0.7), "eps": 1e-3, "amsgrad": amsgrad}
    ours = FusedAdam(models[0], adam_w_mode=peer is AdamW, **settings)
    train([ours, peer(models[1], **settings)], models, range(10), tolerance)


def test_adam_without_bias_correction():
    param = Parameter(torch.ones(1))
    param.grad = torch.ones(1)
    FusedAdam([param], lr=0.1, bias_correction=False).step()
    assert param.item() == pytest.approx(1 - 0.1 * 0.1 / 0.001**0.5)


def test_lion():
    models = [parameters(torch.float64), parameters(torch.float64)]
    optimizers = [FusedLion(models[0], **SETTINGS), twins.Lion(models[1], **SETTINGS)]
    train(optimizers, models, range(10), 1e-13)


def test_lamb_with_tensors_excluded_from_decay():
    ours, theirs = parameters(), parameters(torch.float64)
    fused = DistributedFusedLamb(ours, 0.01, 0.1, exclude_from_weight_decay_fn=lambda p: p.ndim < 2)
    groups = [
        {"params": [p for p in theirs if p.ndim < 2], "weight_decay": 0},
        {"params": [p for p in theirs if p.ndim >= 2]},
    ]
    train([fused, twins.Lamb(groups, **SETTINGS)], [ours, theirs], range(10))
    assert len(fused.report().trust_ratios) == len(ours)


def test_lamb_sums_a_window_and_skips_what_is_not_finite():
    ours, theirs = parameters(), parameters(torch.float64)
    fused = DistributedFusedLamb(ours, gradient_accumulation_steps=2)
    for poisoned in (True, False):
        for step in range(2):
            give_gradients(step, ours)
            ours[2].grad[0] += float("nan") if poisoned else 0
            fused.step()
    give_gradients(0, theirs)
    first = [p.grad for p in theirs]
    give_gradients(1, theirs)
    for param, gradient in zip(theirs, first, strict=True):
        param.grad += gradient
    twins.Lamb(theirs).step()
    assert_same(ours, theirs)
    assert_same([fused.state[ours[3]]["exp_avg"]], [0.1 * theirs[3].grad])
    assert (fused.report().steps, fused.report().skips) == (1, 1)


@pytest.mark.parametrize(
    ("dtype", "master"),
    [(torch.float16, True), (torch.bfloat16, True), (torch.bfloat16, "remainder")],
)
def test_masters_follow_fp32_training(dtype, master):
    ours = parameters(dtype)
    theirs = [Parameter(p.detach().float()) for p in ours]
    (fused, peer), _ = adam_pair(ours, theirs, master_weights=master)
    for step in range(10):
        give_gradients(step, ours, theirs)
        fused.step()
        peer.step()
        assert_same([fused.read_state(p, "master_param") for p in ours], theirs)
        assert_same(ours, theirs, torch.finfo(dtype).eps)


def test_eight_bit_moments():
    optimizers, models = adam_pair(moments="int8")
    train(optimizers, models, range(3), tolerance=0.02)
    assert_same(models[0][:-1], models[1][:-1])  # small tensors keep full moments
    assert 1e-6 < (models[0][-1] - models[1][-1]).abs().mean() < 1e-3


def test_clipping_and_changing_the_threshold():
    (fused, peer), (ours, theirs) = adam_pair(max_grad_norm=1.0)
    for step, threshold in enumerate([1.0, 5.0, None, 2.0]):
        give_gradients(step, ours, theirs)
        norm = torch.nn.utils.clip_grad_norm_(theirs, threshold or float("inf"))
        fused.max_grad_norm = threshold
        fused.step()
        peer.step()
        assert fused.report().gradient_norm == pytest.approx(
            norm.item() if threshold else 0, rel=1e-5
        )
        assert_same([fused.state[ours[3]]["exp_avg"]], [peer.state[theirs[3]]["exp_avg"]])
    assert fused.report().steps == 4


@pytest.mark.parametrize("tensor_lr", [False, True])
def test_groups_added_groups_and_schedulers(tensor_lr):
    models, optimizers = [parameters(), parameters()], []
    for make, model in zip((FusedAdam, AdamW), models, strict=True):
        groups = [{"params": model[:3], "eps": 0.1}, {"params": model[3], "weight_decay": 0}]
        lr = torch.tensor(0.01) if tensor_lr else 0.01
        optimizers.append(make(groups, lr=lr, weight_decay=0.1))
    train(optimizers, models, range(2))
    schedulers = []
    for optimizer, model in zip(optimizers, models, strict=True):
        optimizer.add_param_group({"params": model[4:], "lr": 0.5})
        schedulers.append(lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=10))  # betas too
    for step in range(2, 10):
        train(optimizers, models, [step])
        for scheduler in schedulers:
            scheduler.step()


def test_absent_gradients_leave_a_tensor_and_its_count_alone():
    optimizers, models = adam_pair()
    for step, absent in enumerate([{2, 3}, {3}, {5}, set(range(6)), set()]):
        give_gradients(step, *models, absent=absent)
        for optimizer in optimizers:
            optimizer.step()
        assert_same(*models)


def test_frozen_parameters_get_state_only_once_they_thaw():
    optimizers, models = adam_pair()
    models[0][3].requires_grad_(False)
    optimizers[0].add_param_group({"params": Parameter(torch.arange(3), requires_grad=False)})
    give_gradients(0, *models, absent={3})
    for optimizer in optimizers:
        optimizer.step()
    assert len(optimizers[0]._engine.members) == 5
    train(optimizers, models, range(1, 4))


def test_any_dense_memory_format_with_gradients_in_another():
    optimizers, (ours, theirs) = adam_pair()
    ours[3].data = ours[3].data.t().contiguous().t()
    ours[4].data = ours[4].data.contiguous(memory_format=torch.channels_last)
    train(optimizers, [ours, theirs], range(2))
    for model in ours, theirs:
        model[2].grad = torch.ones(1).expand(7)
        model[4].grad = model[4].grad.contiguous(memory_format=torch.channels_last)
    for optimizer in optimizers:
        optimizer.step()
    assert_same(ours, theirs)


def test_parameters_that_move_or_change_type_keep_their_state():
    optimizers, (ours, theirs) = adam_pair()
    train(optimizers, [ours, theirs], range(2))
    ours[2].data = ours[2].data.clone()
    train(optimizers, [ours, theirs], range(2, 4))
    ours[3].data = ours[3].data.double()
    train(optimizers, [ours, theirs], range(4, 6))


@pytest.mark.parametrize("master", [True, "remainder"])
def test_an_edited_weight_replaces_its_master_and_no_other(master):
    param = Parameter(torch.ones(2, dtype=torch.bfloat16))
    param.grad = torch.ones_like(param)
    optimizer = FusedAdam([param], lr=1e-4, master_weights=master)
    optimizer.step()
    with torch.no_grad():
        param[0] = 0
    optimizer.step()
    assert optimizer.read_state(param, "master_param").tolist() == pytest.approx(
        [-1e-4, 1 - 2e-4], 1e-5
    )


def test_a_model_with_tied_weights_and_a_closure():
    tokens = torch.arange(8)
    losses = []
    for make in FusedAdam, AdamW:
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Embedding(8, 4), torch.nn.Linear(4, 8))
        model[1].weight = model[0].weight
        optimizer = make(model.parameters(), **SETTINGS)

        def closure(model=model, optimizer=optimizer):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(tokens), tokens)
            loss.backward()
            return loss

        with torch.no_grad():
            losses.append([optimizer.step(closure).item() for _ in range(10)])
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_a_parameter_listed_twice_is_updated_once():
    param = Parameter(torch.ones(1))
    param.grad = torch.ones(1)
    with pytest.warns(UserWarning, match="duplicate"):
        FusedLion([param, param], lr=0.25).step()
    assert param.item() == 0.75


def test_zero_grad_and_that_it_frees_gradients():
    params = parameters()
    optimizer = FusedAdam(params, set_grad_none=False)
    train([optimizer], [params], [0])
    optimizer.zero_grad()
    assert not any(p.grad.any() for p in params)
    storage = weakref.ref(params[3].grad.untyped_storage())
    optimizer.zero_grad(set_to_none=True)
    assert storage() is None


def test_autograd_notices_the_update():
    updated, idle = parameters(shapes=[3, 3])
    stale, fresh = (updated**2).sum(), (idle**2).sum()
    updated.grad = torch.ones(3)
    FusedAdam([updated, idle]).step()
    fresh.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_hooks_run_once_and_the_profiler_sees_the_step():
    class Wrapped(FusedAdam):
        def step(self, closure=None):
            return super().step(closure)

    for make in FusedAdam, Wrapped:
        optimizer, calls = make(parameters()), []
        with torch.autograd.profiler.profile() as profile:
            optimizer.step()
        assert f"Optimizer.step#{make.__name__}.step" in {e.name for e in profile.function_events}
        optimizer.register_step_pre_hook(lambda *_, calls=calls: calls.append("before"))
        optimizer.register_step_post_hook(lambda *_, calls=calls: calls.append("after"))
        optimizer.step()
        assert calls == ["before", "after"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("way", ["scaler.step", "unscale_", "apex", "unscale_ and apex"])
def test_grad_scaler(way, device):
    (fused, peer), (ours, theirs) = adam_pair()
    scalers = [torch.amp.GradScaler(device, 8.0, growth_interval=2) for _ in range(2)]
    for step in range(6):
        for scaler, model in zip(scalers, (ours, theirs), strict=True):
            give_gradients(step, model, scale=scaler.scale(torch.ones(())).item())
            model[2].grad[0] += float("inf") if step == 2 else 0
        if "unscale_" in way:
            scalers[0].unscale_(fused)
        if "apex" in way:
            fused.step(grad_scaler=scalers[0])
        else:
            scalers[0].step(fused)
        scalers[1].step(peer)
        for scaler in scalers:
            scaler.update()
        assert scalers[0].get_scale() == scalers[1].get_scale()
        assert_same(ours, theirs)
        assert_same([fused.state[ours[3]]["exp_avg"]], [peer.state[theirs[3]]["exp_avg"]])


def test_a_grad_scaler_moves_between_windows_only(device):
    params = parameters()
    optimizer = DistributedFusedLamb(params, gradient_accumulation_steps=3)
    scaler, scales = torch.amp.GradScaler(device, 8.0, growth_interval=1), []
    for step in range(6):
        give_gradients(step, params, scale=scaler.scale(torch.ones(())).item())
        params[2].grad[0] += float("inf") if step == 3 else 0
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    assert scales == [8, 8, 16, 16, 16, 8]


def test_setting_the_loss_scale_and_the_step():
    param = Parameter(torch.ones(1))
    param.grad = torch.full((1,), 1024.0)
    optimizer = FusedAdam([param], lr=0.1)
    optimizer.set_loss_scale(1024)
    optimizer.set_step(1)
    optimizer.step()
    assert optimizer.state[param]["exp_avg"].item() == pytest.approx(0.1)
    assert param.item() == pytest.approx(1 - 0.1 * (0.1 / 0.19) / (0.001 / 0.001999) ** 0.5)
    assert (optimizer.report().steps, optimizer.report().loss_scale) == (2, 1024)


def test_multi_tensor_functions():
    builder = FusedAdamBuilder()
    assert (builder.NAME, builder.is_compatible(verbose=True)) == ("fused_adam", True)
    assert builder.load(verbose=False).multi_tensor_adam is multi_tensor_adam
    adam, lion, peer_adam, peer_lion = (parameters(torch.float64) for _ in range(4))
    m, v, lion_m = ([torch.zeros_like(p) for p in adam] for _ in range(3))
    peers = AdamW(peer_adam, **SETTINGS), twins.Lion(peer_lion, **SETTINGS)
    for step in range(1, 4):
        give_gradients(step, adam, lion, peer_adam, peer_lion)
        g = [p.grad for p in adam]
        for noop in 1, 0:
            flag = torch.tensor([noop], dtype=torch.int32)
            multi_tensor_adam(2048, flag, [g, adam, m, v], 0.01, 0.9, 0.999, 1e-8, step, 1, 1, 0.1)
            multi_tensor_lion(2048, flag, [g, lion, lion_m], 0.01, 0.9, 0.999, step, 0.1)
        for peer in peers:
            peer.step()
        assert_same(adam + lion, peer_adam + peer_lion, 1e-13)


@pytest.mark.parametrize("name", ["grads", "output_params", "scale", "grad_norms"])
def test_retired_arguments_are_refused(name):
    with pytest.raises(fusestep.Error, match=r"leave gradients in \.grad"):
        FusedAdam(parameters()).step(**{name: 1.0})


def test_sparse_gradients_and_other_devices_are_refused():
    dense, sparse = parameters(shapes=[3, 3])
    dense.grad, sparse.grad = torch.ones(3), torch.ones(3).to_sparse()
    with pytest.raises(fusestep.Error, match=r'"table".*sparse.*SparseAdam'):
        FusedAdam([("bias", dense), ("table", sparse)]).step()
    assert_same([dense], parameters(shapes=[3]), 0)
    with pytest.raises(fusestep.Error, match=r"on meta.*move it there"):
        FusedAdam([Parameter(torch.ones(3, device="meta"))]).step()


@pytest.mark.parametrize(
    ("make", "option", "words"),
    [
        (FusedAdam, {"lr": -1}, "lr is -1"),
        (FusedAdam, {"max_grad_norm": 0}, "max_grad_norm is 0"),
        (FusedLion, {"betas": (0.9, 1)}, r"param_groups\[0\]: betas\[1\] is 1"),
        (FusedLion, {"moments": "int4"}, "'full', 'int8'"),
        (DistributedFusedLamb, {"alignment": 100}, "power of two"),
    ],
)
def test_settings_are_checked_at_once(make, option, words):
    with pytest.raises(ValueError, match=words):
        make(parameters(), **option)


def test_a_group_that_sits_out_a_step_keeps_its_state():
    ours, theirs = parameters(), parameters()
    fused = FusedAdam([{"params": ours[:3]}, {"params": ours[3:]}], weight_decay=0.01)
    peer, groups = AdamW(theirs), fused.param_groups
    for step in range(3):
        give_gradients(step, ours, theirs)
        for part in [groups[:1], groups[1:]] if step < 2 else [groups[:1], groups]:
            fused.param_groups = part  # as DeepSpeed's ZeRO does
            fused.step()
            fused.zero_grad()
        peer.step()
        assert_same(ours, theirs)


def test_a_scalers_step_can_be_tried_again_after_an_error(device):
    param = Parameter(torch.ones(2))
    fused, scaler = FusedAdam([param]), torch.amp.GradScaler(device, 8.0)
    scaler.scale(param.sum()).backward()
    fused.set_loss_scale(2.0)
    with pytest.raises(fusestep.Error, match="set_loss_scale"):
        scaler.step(fused)
    fused.set_loss_scale(None)
    scaler.step(fused)
    assert fused.state[param]["exp_avg"].tolist() == pytest.approx([0.1, 0.1])


def test_a_window_has_one_scale_and_counts_its_writes():
    param = Parameter(torch.ones(2))
    fused = DistributedFusedLamb([param], gradient_accumulation_steps=2)
    fused.set_loss_scale(torch.tensor(4.0))
    param.grad = torch.full((2,), 4.0)
    fused.step()
    param.grad, version = None, param._version
    fused.set_loss_scale(None)
    with pytest.raises(fusestep.Error, match="some are not"):
        fused.step()
    fused.set_loss_scale(4.0)
    fused.step()
    assert param._version > version
    assert fused.state[param]["exp_avg"].tolist() == pytest.approx([0.1, 0.1])


def test_a_scale_that_moves_within_a_window_is_divided_out_of_each_call(tmp_path):
    param = Parameter(torch.ones(2))
    fused = DistributedFusedLamb([param], gradient_accumulation_steps=3)
    # A window that was open in the file must close, even if the new optimizer's is shorter.
    for scale, calls in (8.0, 3), (4.0, 1), (32.0, 1):
        fused.set_loss_scale(scale)
        param.grad = torch.full((2,), scale)
        fused.step()
        fused.save(tmp_path / "run.h5")
        fused = DistributedFusedLamb([param], gradient_accumulation_steps=calls)
        fused.load(tmp_path / "run.h5")
    assert fused.state[param]["exp_avg"].tolist() == pytest.approx([0.3, 0.3])


@pytest.mark.parametrize("use_master", [True, False])
def test_paddles_choices_between_masters_and_16_bits(use_master):
    param = Parameter(torch.ones(1, dtype=torch.float16))
    fused = DistributedFusedLamb(
        [param],
        lr=2**-13,
        gradient_accumulation_steps=2,
        use_master_param_norm=use_master,
        use_master_acc_grad=use_master,
    )
    for gradient in 2048, 1, 0, 0:  # fp16 rounds 2049 to 2048, and 1 - 2**-13 to 1
        param.grad = torch.full_like(param, gradient)
        fused.step()
    assert fused.state[param]["exp_avg"].item() == pytest.approx(0.09 * (2048 + use_master))
    norm = fused.report().trust_ratios["param0"].weight_norm
    assert norm == pytest.approx(1 - use_master * 2**-13)


@pytest.mark.cpu(reason="files are mapped into the host's memory")
def test_weights_mapped_at_an_odd_byte_are_moved():
    def misaligned(values):
        return torch.frombuffer(bytearray(17), dtype=torch.float32, offset=1).copy_(values)

    param = Parameter(misaligned(torch.ones(4)))
    param.grad = torch.ones(4)
    fused = FusedAdam([param], lr=0.1)
    fused.step()
    param.data = misaligned(param.detach())
    fused.step()
    assert param.tolist() == pytest.approx([0.8] * 4)
    assert fused.state[param]["step"] == 2
