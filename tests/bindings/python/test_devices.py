# SPDX-License-Identifier: Apache-2.0
"""The tests' own choice of a device. If it failed, they would pass beside an unused GPU."""

import devices
import pytest
import torch
from twins import ones, parameters

from fusestep.torch import FusedAdam, _member, _tensors


def test_a_tests_optimizer_runs_on_its_device(device):
    optimizer = FusedAdam([ones(1), *parameters(), *torch.nn.Linear(1, 1).parameters()])
    optimizer.step()
    assert {param.device.type for param in optimizer.param_groups[0]["params"]} == {device}
    assert optimizer._engine.device.type == device


@pytest.mark.cpu(reason="it needs PyTorch's own default")
def test_only_the_tensors_of_tests_and_models_are_placed():
    with devices.Placement("meta"):
        placed = [ones(1), torch.tensor(1.0), *parameters(), torch.nn.Linear(1, 1).weight]
        left = [torch.ones(1, device="cpu"), _member.count_tensor(1)]
    assert all(each.is_meta for each in placed) and all(each.is_cpu for each in left)


@pytest.mark.parametrize(
    ("requested", "is_served", "has_gpu", "outcome"),
    [
        ("", True, True, "cuda"),
        ("", True, False, "cpu"),
        ("", False, True, "cpu"),
        ("cpu", True, True, "cpu"),
        ("cuda", True, True, "cuda"),
        ("cuda", True, False, "finds no GPU"),
        ("cuda", False, True, "does not serve"),
        ("gpu", True, True, "expected cpu or cuda"),
    ],
)
def test_a_requested_device_is_used_or_fails(monkeypatch, requested, is_served, has_gpu, outcome):
    monkeypatch.setattr(devices, "REQUESTED", requested)
    monkeypatch.setattr(_tensors, "is_served", lambda _: is_served)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    if outcome in ("cpu", "cuda"):
        assert devices._choose() == outcome
    else:
        with pytest.raises(pytest.UsageError, match=outcome):
            devices._choose()
