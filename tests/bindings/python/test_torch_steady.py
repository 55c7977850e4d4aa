# SPDX-License-Identifier: Apache-2.0
"""After a few steps without edits, a step takes a fast path that only checks that nothing has
changed. Every kind of edit must end that path, so these tests make each edit at that point, to
FusedAdam and to PyTorch's AdamW."""

import pytest
import torch
from torch.nn import Parameter
from torch.optim import AdamW
from twins import assert_same

from fusestep.torch import FusedAdam


def set_key(key, value):
    return lambda optimizer, _: optimizer.param_groups[0].update({key: value})


def reassign(key, change):
    def edit(optimizer, params):
        tensor = params[0] if key is None else optimizer.state[params[0]][key]
        tensor.data = change(tensor.data)

    return edit


def replace_moment(optimizer, params):
    optimizer.state[params[0]]["exp_avg"] = torch.full((3, 3), 5.0)


def replace_entry(optimizer, params):
    optimizer.state[params[0]] = {k: 2 * v for k, v in optimizer.state[params[0]].items()}


def give_first_gradient(_, params):
    params[2].grad = torch.ones(2)


def thaw(_, params):
    params[3].requires_grad_().grad = torch.ones(2)


def negate_gradient_lazily(_, params):
    params[0].grad = torch._neg_view(params[0].grad)


def transpose_gradient(_, params):
    params[0].grad = params[0].grad.t()


EDITS = {
    "lr": set_key("lr", 0.3),
    "betas": set_key("betas", (0.5, 0.6)),
    "maximize": set_key("maximize", True),
    "a group's list": lambda optimizer, _: optimizer.param_groups[0]["params"].pop(1),
    "the weight's memory": reassign(None, lambda data: 2 * data),
    "the weight's strides": reassign(None, torch.t),
    "a moment's memory": reassign("exp_avg", lambda data: -data),
    "a moment's strides": reassign("exp_avg", torch.t),
    "the count's memory": reassign("step", lambda data: data + 7),
    "another moment": replace_moment,
    "another entry": replace_entry,
    "no entry": lambda optimizer, params: optimizer.state.pop(params[0]),
    "no gradient": lambda _, params: setattr(params[1], "grad", None),
    "a first gradient": give_first_gradient,
    "a thawed parameter": thaw,
    "a lazy gradient": negate_gradient_lazily,
    "the gradient's strides": transpose_gradient,
}


def settled(kind, **options):
    params = [Parameter(torch.arange(9.0).view(3, 3)), *(Parameter(torch.ones(2)) for _ in "123")]
    params[0].grad, params[1].grad = torch.arange(9.0).view(3, 3) - 2, torch.ones(2)
    params[3].requires_grad_(False)
    optimizer = kind(params, **{"lr": 0.1, "weight_decay": 0.1} | options)
    for _ in range(4):
        optimizer.step()
    return optimizer, params


def assert_agree_after(edit, **options):
    runs = []
    for kind in FusedAdam, AdamW:
        optimizer, params = settled(kind, **{k: make() for k, make in options.items()})
        edit(optimizer, params)
        for _ in range(3):
            optimizer.step()
        runs.append(params)
    assert_same(*runs)


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_after_steady_steps_counts(edit):
    assert_agree_after(edit)


def test_settings_that_change_in_place_count():
    def edit(optimizer, _):
        group = optimizer.param_groups[0]
        group["betas"] = [0.9, 0.999]
        for _ in range(3):
            optimizer.step()
        group["betas"][0] = 0.1

    assert_agree_after(edit)
    assert_agree_after(
        lambda optimizer, _: optimizer.param_groups[0]["lr"].fill_(0.5),
        lr=lambda: torch.tensor(0.1),
    )


def test_a_rate_that_comes_back_with_another_edit_counts():
    def edit(optimizer, _):
        optimizer.param_groups[0]["lr"] = 0.5
        optimizer.step()
        optimizer.param_groups[0].update(lr=0.1, note="anything")

    assert_agree_after(edit)


def test_a_changed_attribute_counts():
    optimizer, params = settled(FusedAdam, weight_decay=0.0, betas=(0.0, 0.0))
    optimizer.max_grad_norm = 1.0
    params[0].grad.zero_()
    params[1].grad.copy_(torch.tensor([3.0, 4.0]))
    optimizer.step()
    assert optimizer.state[params[1]]["exp_avg"].tolist() == pytest.approx([0.6, 0.8])
