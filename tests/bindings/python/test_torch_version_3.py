# SPDX-License-Identifier: Apache-2.0
"""version_3.pt holds a pickle and a `state_dict` of each run below, after its first steps."""

from pathlib import Path

import pytest
import torch
from twins import assert_same, parameters, train

from fusestep.torch import (
    AdamW,
    FusedBroyden,
    FusedLBFGS,
    FusedMuon,
    FusedScheduleFreeAdamW,
    FusedSOAP,
)

SAVED_STEPS = 3
RUNS = {
    "adamw": (AdamW, {"lr": 0.1, "betas": (0.8, 0.7)}),
    "schedule_free": (FusedScheduleFreeAdamW, {"lr": 0.1, "warmup_steps": 2}),
    "muon": (FusedMuon, {"lr": 0.1, "products": "full"}),
    "soap": (FusedSOAP, {"lr": 0.1, "eps": 1e-2, "precondition_frequency": 2, "max_block_size": 3}),
    "lbfgs": (FusedLBFGS, {"max_iter": 2, "history_size": 3}),
    "broyden": (FusedBroyden, {"max_iter": 2}),
}


def advance(optimizer, steps):
    params = optimizer.param_groups[0]["params"]

    def closure():
        optimizer.zero_grad()
        flat = torch.cat([param.flatten() for param in params])
        loss = ((flat[1:] - flat[:-1] ** 2) ** 2).sum() + ((flat - 1) ** 2).sum()
        loss.backward()
        return loss

    if isinstance(optimizer, FusedScheduleFreeAdamW):
        optimizer.train()
    for _ in range(steps):
        optimizer.step(closure)
    return params


def first_steps(name):
    kind, keywords = RUNS[name]
    optimizer = kind(parameters(torch.float64, [(4, 3), (2,)]), **keywords)
    advance(optimizer, SAVED_STEPS)
    return optimizer


def kept(name, device):
    return torch.load(Path(__file__).parent / "version_3.pt", device, weights_only=False)[name]


@pytest.mark.parametrize("form", ["pickle", "state_dict"])
@pytest.mark.parametrize("name", RUNS)
def test_a_run_goes_on_as_if_it_had_not_stopped(name, form, device):
    saved = kept(name, device)
    resumed = saved["pickle"]
    if form == "state_dict":
        resumed = RUNS[name][0](saved["model"])
        resumed.load_state_dict(saved["state_dict"])
    assert_same(advance(resumed, 3), advance(first_steps(name), 3), 1e-7)


@pytest.mark.parametrize("form", ["pickle", "state_dict"])
def test_remainders_and_codes_keep_their_values(form, device):
    """The file also has the values that these stored forms stand for."""
    saved = kept("narrow", device)
    (param,), resumed = saved["model"], saved["pickle"]
    if form == "state_dict":
        resumed = AdamW([param], moments="int8")
        resumed.load_state_dict(saved["state_dict"])
    for key in "exp_avg", "exp_avg_sq", "master_param":
        assert torch.equal(resumed.read_state(param, key), saved[key])
    train([resumed], [[param]], [SAVED_STEPS])
    assert resumed.state[param]["step"] == SAVED_STEPS + 1
