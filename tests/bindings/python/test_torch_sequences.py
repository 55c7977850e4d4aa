# SPDX-License-Identifier: Apache-2.0
"""Seeded random sequences of what users do, applied to FusedAdam and to PyTorch's AdamW alike."""

import copy
import io
import os
import pickle
import random

import pytest
import torch
from torch.nn import Parameter
from torch.optim import AdamW
from twins import assert_same_state

from fusestep.torch import FusedAdam

SEEDS = int(os.environ.get("FUSESTEP_TEST_SEEDS", 40))
MOMENTS = "exp_avg", "exp_avg_sq", "max_exp_avg_sq"


class Run:
    """One optimizer. Two runs with one seed make the same choices, as long as they agree."""

    def __init__(self, make, seed):
        self.make, self.random = make, random.Random(seed)
        self.source = torch.Generator().manual_seed(seed)
        self.optimizer = make([self.new_group()], lr=0.01, weight_decay=0.1)
        self.kept = {}

    @property
    def params(self):
        return [param for group in self.optimizer.param_groups for param in group["params"]]

    def values(self, shape, dtype=torch.float64):
        return torch.randn(shape, generator=self.source).to(dtype)

    def new_group(self):
        shapes = self.random.choices([(4, 4), (3, 5), (6,), (2, 3, 4), (1, 1)], k=2)
        group = {"params": [Parameter(self.values(shape)) for shape in shapes]}
        return group | {key: self.random.random() < 0.3 for key in ("amsgrad", "maximize")}

    def pick(self):
        return self.random.choice(self.params)

    def moments_of(self, param):
        entry = self.optimizer.state.get(param, {})
        return [(entry, key) for key in MOMENTS if key in entry]

    def step(self):
        for param in self.params:
            is_present = self.random.random() < 0.8
            param.grad = self.values(param.shape, param.dtype) if is_present else None
        self.optimizer.step()

    def edit_weight(self):
        param, factor = self.pick(), self.random.uniform(0.5, 1.5)
        self.random.choice([param.data, param.detach()]).mul_(factor)
        if self.random.random() < 0.3:
            param.data = param.data.clone()

    def transpose_weight(self):
        if (param := self.pick()).shape == (4, 4):
            param.data = param.data.t()

    def edit_state(self):
        for entry, key in self.moments_of(self.pick()):
            way = self.random.randrange(4)
            if way == 0:
                entry[key].mul_(0.5)
            elif way == 1:
                entry[key].data.mul_(2)
            elif way == 2:
                entry[key].data = entry[key] * 3
            else:
                entry[key] = entry[key] * 0.25

    def edit_count(self):
        if entry := self.optimizer.state.get(self.pick()):
            count = self.random.randrange(1, 50)
            if self.random.random() < 0.5:
                entry["step"].fill_(count)
            else:
                entry["step"] = torch.tensor(float(count))

    def keep_reference(self):
        for entry, key in self.moments_of(self.pick()):
            self.kept[key] = entry[key]

    def edit_through_reference(self):
        for tensor in self.kept.values():
            tensor.data.mul_(0.9)

    def forget_state(self):
        if self.random.random() < 0.8:
            self.optimizer.state.pop(self.pick(), None)
        else:
            self.optimizer.state.clear()

    def edit_settings(self):
        group = self.random.choice(self.optimizer.param_groups)
        choices = {
            "lr": 0.03,
            "betas": (0.5, 0.9),
            "eps": 1e-3,
            "weight_decay": 0,
            "maximize": True,
        }
        group.update([self.random.choice(list(choices.items()))])

    def change_rows(self, change, grow):
        group = self.random.choice(self.optimizer.param_groups)
        index = self.random.randrange(len(group["params"]))
        param = group["params"][index]
        param.grad = None
        for entry, key in self.moments_of(param):
            entry[key] = change(entry[key], torch.zeros_like(entry[key][:1]))
        data = change(param.data, self.values(param[:1].shape, param.dtype) if grow else None)
        if self.random.random() < 0.5:
            param.data = data
            return
        group["params"][index] = Parameter(data)
        if param in self.optimizer.state:
            self.optimizer.state[group["params"][index]] = self.optimizer.state.pop(param)

    def prune_rows(self):
        self.change_rows(lambda tensor, _: tensor[: max(1, len(tensor) - 1)], grow=False)

    def add_rows(self):
        self.change_rows(lambda tensor, row: torch.cat([tensor, row]), grow=True)

    def add_group(self):
        if len(self.optimizer.param_groups) < 4:
            self.optimizer.add_param_group(self.new_group())

    def change_type(self):
        param = self.pick()
        dtype = torch.float32 if param.dtype == torch.float64 else torch.float64
        param.grad, param.data = None, param.data.to(dtype)
        for entry, key in self.moments_of(param):
            entry[key] = entry[key].to(dtype)

    def through_state_dict(self):
        file = io.BytesIO()
        torch.save(self.optimizer.state_dict(), file)
        file.seek(0)
        if self.random.random() < 0.5:
            groups = [{"params": group["params"]} for group in self.optimizer.param_groups]
            self.optimizer = self.make(groups, lr=0.01, weight_decay=0.1)
        self.optimizer.load_state_dict(torch.load(file, weights_only=True))

    def through_pickle(self):
        self.optimizer = pickle.loads(pickle.dumps(self.optimizer))

    def through_deepcopy(self):
        self.optimizer = copy.deepcopy(self.optimizer)

    def outcome(self):
        entries = [dict(self.optimizer.state.get(param, {})) for param in self.params]
        return [param.detach() for param in self.params], entries, self.kept


ACTIONS = [Run.step] * 8 + [
    *(Run.edit_weight, Run.transpose_weight, Run.edit_state, Run.edit_count, Run.forget_state),
    *(Run.keep_reference, Run.edit_through_reference, Run.edit_settings, Run.add_group),
    *(Run.prune_rows, Run.add_rows, Run.change_type),
    *(Run.through_state_dict, Run.through_pickle, Run.through_deepcopy),
]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_any_sequence_gives_adamws_results(seed):
    ours, theirs = Run(FusedAdam, seed), Run(AdamW, seed)
    for number, action in enumerate(random.Random(seed).choices(ACTIONS, k=60)):
        action(ours)
        action(theirs)
        assert_same_state(
            ours.outcome(),
            theirs.outcome(),
            rtol=1e-5,
            atol=1e-5,
            msg=lambda text, where=f"{action.__name__} ({number})": f"after {where}: {text}",
        )
