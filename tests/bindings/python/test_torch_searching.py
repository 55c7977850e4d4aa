# SPDX-License-Identifier: Apache-2.0
"""FusedLBFGS and FusedBroyden, and the searches behind them."""

import copy
import io

import numpy as np
import pytest
import torch
from devices import DEVICE
from torch.nn import Parameter

import fusestep
from fusestep.torch import FusedBroyden, FusedLBFGS

both = pytest.mark.parametrize("kind", [FusedLBFGS, FusedBroyden])


def start(dtype=torch.float64):
    return [Parameter(torch.tensor([x], dtype=dtype, device=DEVICE)) for x in (-1.2, 1.0)]


def valley(optimizer, scale=1.0, calls=None):
    def closure():
        x, y = optimizer.param_groups[0]["params"][:2]
        optimizer.zero_grad()
        loss = scale * (100 * (y - x * x) ** 2 + (1 - x) ** 2).sum()
        loss.backward()
        if calls is not None:
            calls.append(loss.item())
        return loss

    return closure


@both
@pytest.mark.parametrize("scale", [1.0, 1e-20])
def test_it_needs_no_tuning_and_leaves_the_best_point(kind, scale):
    params, calls = start(), []
    optimizer = kind([*params, Parameter(torch.ones(2, device=DEVICE))], max_iter=7)
    assert optimizer.step(valley(optimizer, scale, calls)).item() == pytest.approx(24.2 * scale)
    assert valley(optimizer, scale)().item() == min(calls) == optimizer.report().loss
    assert optimizer.state_dict()["state"][0]["func_evals"] == len(calls) <= 8
    for _ in range(12):
        optimizer.step(valley(optimizer, scale))
    assert [param.item() for param in params] == pytest.approx([1, 1], abs=1e-9)


@pytest.mark.parametrize("tolerance", ["tolerance_grad", "tolerance_change"])
def test_a_tolerance_that_is_given_ends_a_step(tolerance):
    optimizer = FusedLBFGS(start(), max_iter=100, **{tolerance: 1e-2})
    optimizer.step(valley(optimizer))
    assert 1e-12 < optimizer.report().loss < 5 and not optimizer.report().finished


@both
@pytest.mark.parametrize("way", ["file", "deepcopy", "moved"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_run_resumes_to_the_bit(kind, way, dtype):
    keywords = {"max_iter": 5, "history_size": 3, "narrow_history": True}
    straight, stopped = kind(start(dtype), **keywords), kind(start(dtype), **keywords)
    for optimizer in straight, stopped:
        optimizer.step(valley(optimizer))
    params = stopped.param_groups[0]["params"]
    if way == "file":
        torch.save(stopped.state_dict(), file := io.BytesIO())
        resumed = kind(copy.deepcopy(params))
        resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    elif way == "deepcopy":
        resumed = copy.deepcopy(stopped)
    else:
        params[0].data, resumed = params[0].data.clone(), stopped
    for optimizer in straight, resumed:
        optimizer.step(valley(optimizer))
    assert resumed.param_groups[0]["params"] == straight.param_groups[0]["params"]


def test_complex_weights_with_bounds_and_a_mask():
    param = Parameter(torch.zeros(3, dtype=torch.complex128, device=DEVICE))
    target = torch.tensor([1 + 5j, 2 - 1j, 3], device=DEVICE)
    optimizer = FusedLBFGS([param], upper_bound=2.5)
    optimizer.set_limits(param, step_factor=torch.tensor([True, True, False], device=DEVICE))

    def closure():
        optimizer.zero_grad()
        loss = (param - target).abs().square().sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    assert param.tolist() == pytest.approx([1 + 2.5j, 2 - 1j, 0])
    copy.deepcopy(optimizer)


def test_a_closure_that_raises_leaves_the_best_point():
    optimizer, calls = FusedLBFGS(start()), []

    def closure():
        if len(calls) == 4:
            raise KeyboardInterrupt
        return valley(optimizer, calls=calls)()

    with pytest.raises(KeyboardInterrupt):
        optimizer.step(closure)
    assert valley(optimizer)().item() == min(calls)


def test_a_search_goes_on_in_another_precision_and_needs_gradients():
    optimizer = FusedLBFGS(params := start(torch.float32))
    optimizer.step(valley(optimizer))
    for param in params:
        param.data = param.data.double()
    for _ in range(4):
        optimizer.step(valley(optimizer))
    assert [param.item() for param in params] == pytest.approx([1, 1], abs=1e-9)
    optimizer.zero_grad()
    with pytest.raises(fusestep.Error, match="backward"):
        optimizer.step(lambda: 1.0)


def test_the_state_of_other_parameters_is_refused_and_pytorchs_is_taken():
    theirs, ours = torch.optim.LBFGS(start(), max_iter=3), FusedLBFGS(start())
    theirs.step(valley(theirs))
    ours.load_state_dict(theirs.state_dict())
    ours.step(valley(ours))
    assert ours.param_groups[0]["max_iter"] == 3
    other = FusedLBFGS([Parameter(torch.ones(2, device=DEVICE)) for _ in "xy"])
    with pytest.raises(ValueError, match="other parameters"):
        other.load_state_dict(ours.state_dict())
    assert other.param_groups[0]["max_iter"] == 20


def test_numpy_arrays_in_several_groups_share_one_search():
    x, y, dx, dy = np.zeros(2), np.zeros(1, np.float32), np.empty(2), np.empty(1, np.float32)
    rule = fusestep.Lbfgs(max_evaluations=2)
    groups = [fusestep.Group("x", rule).add("x", x, dx)]
    groups += [fusestep.Group("y", rule, upper_bound=1.0).add("y", y, dy)]
    optimizer = fusestep.Optimizer(groups)
    for reason in "evaluation_limit", "converged":
        while not optimizer.report().finished:
            dx[:], dy[:] = x - y, 3 * y - x.sum() - 4
            optimizer.step(loss=(np.square(x - y).sum() + (y[0] - 4) ** 2) / 2)
        assert optimizer.report().stop_reason == reason
        optimizer.set_rule("y", fusestep.Lbfgs())
    assert [*x, *y] == pytest.approx([1, 1, 1])
