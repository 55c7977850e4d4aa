# SPDX-License-Identifier: Apache-2.0
"""FusedScheduleFreeAdamW, and its two modes."""

import copy
import io

import h5py
import pytest
import torch
from twins import ScheduleFree, assert_same, give_gradients, parameters, train

import fusestep
from fusestep.torch import FusedScheduleFreeAdamW, export_weights


def trained(dtype=torch.float32, **keywords):
    params = parameters(dtype)
    optimizer = FusedScheduleFreeAdamW(params, lr=0.05, weight_decay=0.1, **keywords)
    train([optimizer], [params], range(3))
    return params, optimizer


def test_training_and_evaluation_follow_the_paper():
    ours, theirs = parameters(torch.float64), parameters(torch.float64)
    fused = FusedScheduleFreeAdamW(ours, lr=0.05, weight_decay=0.1)
    paper = ScheduleFree(theirs, lr=0.05, weight_decay=0.1)
    fused.eval()
    assert_same(ours, theirs, 0)
    for step in range(4):
        fused.train()
        train([fused, paper], [ours, theirs], [step], 1e-12)
        fused.eval()
        assert_same(ours, [paper.state[p]["last"][1] for p in theirs], 1e-12)
    with pytest.raises(fusestep.Error, match=r"call train\(\)"):
        fused.step()


@pytest.mark.parametrize("way", ["state_dict", "deepcopy", "file"])
@pytest.mark.parametrize(
    ("dtype", "keywords"),
    [(torch.float32, {}), (torch.bfloat16, {}), (torch.float16, {"moments": "int8"})],
)
def test_a_run_that_is_saved_during_evaluation_resumes_to_the_bit(tmp_path, way, dtype, keywords):
    straight, undisturbed = trained(dtype, **keywords)
    params, optimizer = trained(dtype, **keywords)
    optimizer.eval()
    averages = [p.detach().clone() for p in params]
    fresh = parameters(dtype)
    resumed = FusedScheduleFreeAdamW(fresh, **keywords)
    if way == "deepcopy":
        fresh, resumed = copy.deepcopy((params, optimizer))
    elif way == "file":
        optimizer.save(tmp_path / "run.h5")
        resumed.eval()
        resumed.load(tmp_path / "run.h5")
    else:
        torch.save(optimizer.state_dict(), stream := io.BytesIO())
        resumed.load_state_dict(torch.load(io.BytesIO(stream.getvalue())))
        for param, average in zip(fresh, averages, strict=True):
            param.data.copy_(average)
    assert_same(params + fresh, averages * 2, 0)
    optimizer.train()
    resumed.train()
    train([undisturbed, optimizer, resumed], [straight, params, fresh], range(3, 5), 0)


def test_the_state_of_the_schedulefree_package_loads():
    theirs = parameters(torch.float64)
    paper = ScheduleFree(theirs, lr=0.05, weight_decay=0.1)
    train([paper], [theirs], range(3))
    _, averages, zs, squares = zip(*(paper.state[p]["last"] for p in theirs), strict=True)
    group = {"params": list(range(len(theirs))), "lr": 0.05, "weight_decay": 0.1, "k": 3}
    group |= {"train_mode": False, "lr_max": 0.05, "weight_sum": 3 * 0.05**2, "scheduled_lr": 0.05}
    state = {k: {"z": zs[k], "exp_avg_sq": squares[k]} for k in group["params"]}
    ours = [torch.nn.Parameter(x.clone()) for x in averages]
    fused = FusedScheduleFreeAdamW(ours)
    fused.load_state_dict({"state": state, "param_groups": [group]})
    fused.train()
    train([fused, paper], [ours, theirs], range(3, 5), 1e-12)


def test_an_export_during_evaluation_holds_the_averages(tmp_path):
    params, optimizer = trained()
    optimizer.eval()
    export_weights(optimizer, tmp_path / "weights.h5")
    with h5py.File(tmp_path / "weights.h5") as file:
        exported = file["optimizers/optimizer/tensors/weight/param3"][...]
    assert exported.tolist() == params[3].tolist()


def test_z_starts_from_weights_that_were_loaded_after_a_save(tmp_path):
    ours, theirs = parameters(), parameters()
    fused = FusedScheduleFreeAdamW(ours, lr=0.05, weight_decay=0.1)
    fused.set_step(0)
    fused.save(tmp_path / "start.h5")
    for param in ours + theirs:
        param.data.add_(1)
    give_gradients(0, ours, theirs)
    train([fused, ScheduleFree(theirs, lr=0.05, weight_decay=0.1)], [ours, theirs], range(2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_that_are_set_during_evaluation_are_kept(dtype):
    (params, optimizer), (straight, _) = trained(dtype), trained(dtype)
    optimizer.eval()
    params[0].data.fill_(0.5)
    evaluated = [p.detach().clone() for p in params]
    optimizer.train()
    assert_same(params, evaluated[:1] + straight[1:], 0)
    optimizer.eval()
    assert_same(params, evaluated, 0 if dtype == torch.float32 else 2**-8)
