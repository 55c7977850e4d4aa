# SPDX-License-Identifier: Apache-2.0
"""Background saves, exports, several optimizers, and whole models in one file."""

import subprocess
import sys

import h5py
import numpy as np
import pytest
import torch
from torch import nn

import fusestep
from fusestep.torch import FusedAdam, FusedSGD


def sgd(lr, names="w"):
    weights = {name: np.zeros(100_000) for name in names}
    group = fusestep.Group("all", fusestep.Sgd(lr=lr))
    for name, weight in weights.items():
        group.add(name, weight, np.ones_like(weight))
    return weights["w"], fusestep.Optimizer([group])


def test_a_background_save_holds_the_state_of_its_call(tmp_path):
    (weight, optimizer), saver = sgd(1), fusestep.BackgroundSaver()
    optimizer.step()
    result = saver.save(optimizer, fusestep.Folder(tmp_path), values={"epoch": 1})
    optimizer.step()
    assert (result.in_background, result.foreground_reason) == (True, "")
    assert fusestep.load(optimizer, fusestep.Folder(tmp_path)).values == {"epoch": 1}
    assert (weight == -1).all()

    with pytest.raises(fusestep.Error, match="absent"):
        saver.save(optimizer, tmp_path / "absent" / "run.h5")


FAILING_SAVE = """
import resource, signal
import numpy as np
import fusestep

optimizer = fusestep.Optimizer([fusestep.Group("g", fusestep.Sgd()).add("w", np.ones(10**5), None)])
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))
saver = fusestep.BackgroundSaver()
saver.save(optimizer, "run.h5")
"""


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("", 1),
        ("del saver", 1),
        ("try: saver.wait()\nexcept fusestep.Error: pass", 0),
        ("try: fusestep.load(optimizer, 'run.h5')\nexcept fusestep.Error: pass", 1),
    ],
)
def test_a_save_that_fails_unseen_fails_the_process(tmp_path, ending, status):
    command = [sys.executable, "-c", FAILING_SAVE + ending + "\nprint('the end')"]
    job = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert (job.returncode, job.stdout) == (status, "the end\n"), job.stderr
    assert ("File too large" in job.stderr) == bool(status)


def test_a_script_that_ends_lets_its_save_end(tmp_path):
    subprocess.run([sys.executable, __file__, tmp_path / "run.h5"], check=True, timeout=200)
    weight, optimizer = sgd(1)
    fusestep.load(optimizer, tmp_path / "run.h5", keep_settings=False)
    assert (weight == -3).all()


def test_several_optimizers_share_a_file_and_an_export(tmp_path):
    both = {"actor": sgd(1)[1], "critic": sgd(2, "wb")[1]}
    for optimizer in both.values():
        optimizer.step()
    fusestep.save(both, tmp_path / "run.h5")
    (first, actor), (second, critic) = sgd(5), sgd(5)
    result = fusestep.load(
        {"critic": critic, "actor": actor},
        tmp_path / "run.h5",
        allow_extra=True,
        keep_settings=False,
    )
    assert (first[0], second[0], critic.rule("all").lr, result.extra) == (-1, -2, 2, ["critic/b"])

    fusestep.export_weights(both, tmp_path / "weights.h5")
    with h5py.File(tmp_path / "weights.h5") as file:
        exported = file["optimizers/critic/tensors/weight/b"]
        assert (exported.dtype, exported[7]) == (np.float64, -2)
    with pytest.raises(fusestep.Error, match="twice"):
        fusestep.save({"a": actor, "b": actor}, tmp_path / "run.h5")
    with pytest.raises(fusestep.Error, match=r"expected a fusestep\.Optimizer"):
        fusestep.save({}, tmp_path / "run.h5")


class Network(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3))
        self.head = nn.Linear(4, 4)
        self.tied = self.frozen
        self.register_buffer("mask", torch.rand(4) > 0.3 * seed)
        self.register_buffer("shift", torch.rand(1).expand(4))
        self.register_buffer("cache", torch.rand(seed + 1), persistent=False)

    def forward(self, x):
        return self.head(self.body(self.frozen(x))) * self.mask + self.shift


@pytest.mark.parametrize("in_background", [False, True])
def test_one_file_resumes_a_whole_model_with_two_optimizers(tmp_path, in_background, device):
    random = torch if device == "cpu" else torch.cuda

    def start(seed):
        model = Network(seed)
        body = FusedAdam([*model.body.parameters(), *model.frozen.parameters()], lr=0.1 + seed)
        return model, {"body": body, "head": FusedSGD(model.head.parameters(), 0.1, momentum=0.5)}

    def train(model, optimizers):
        for _ in range(3):
            model.zero_grad()
            model(torch.randn(8, 4)).square().mean().backward()
            for optimizer in optimizers.values():
                optimizer.step()

    path, saver = tmp_path / "run.h5", fusestep.BackgroundSaver() if in_background else None
    model, optimizers = start(0)
    train(model, optimizers)
    entries = {"arrays": {"rng": random.get_rng_state()}, "per_rank": "rng"}
    fusestep.torch.save(optimizers, path, model=model, saver=saver, values={"epoch": 1}, **entries)
    train(model, optimizers)
    if saver:
        saver.wait()

    resumed, others = start(2)
    rng = random.get_rng_state()
    result = fusestep.torch.load(others, path, model=resumed, arrays={"rng": rng}, per_rank="rng")
    random.set_rng_state(rng)
    train(resumed, others)
    assert result.values["epoch"] == 1
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_model_that_the_file_lacks_or_cannot_hold_is_refused(tmp_path):
    model = Network(0)
    optimizer = FusedAdam(model.parameters())
    optimizer.save(tmp_path / "run.h5")
    with pytest.raises(fusestep.Error, match=r"torch\.model\.body.*no array"):
        optimizer.load(tmp_path / "run.h5", model=model)
    model.register_state_dict_post_hook(lambda _, saved, *__: saved.update(extra=torch.ones(1)))
    with pytest.raises(fusestep.Error, match='"extra", which is neither'):
        optimizer.save(tmp_path / "run.h5", model=model)


def test_a_parameter_may_be_frozen_at_the_save_and_trained_at_the_load(tmp_path):
    saved, resumed = Network(0), Network(1).requires_grad_(True)
    FusedAdam(saved.named_parameters()).save(tmp_path / "run.h5", model=saved)
    optimizer = FusedAdam(resumed.named_parameters())
    result = optimizer.load(tmp_path / "run.h5", model=resumed, allow_missing=True)
    assert result.missing == ["frozen.weight", "frozen.bias"]
    torch.testing.assert_close(resumed.state_dict(), saved.state_dict(), rtol=0, atol=0)

    optimizer.save(tmp_path / "run.h5", model=resumed)
    with pytest.raises(fusestep.Error, match=r"frozen\.bias.*freeze it afterwards"):
        FusedAdam(saved.named_parameters()).load(tmp_path / "run.h5", model=saved, allow_extra=True)


def test_a_class_exports_its_masters(tmp_path):
    param = nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
    optimizer = FusedSGD([("w", param)], 2**-12, master_weights=True)
    param.grad = torch.ones_like(param)
    optimizer.step()
    fusestep.torch.export_weights(optimizer, tmp_path / "weights.h5")
    with h5py.File(tmp_path / "weights.h5") as file:
        assert file["optimizers/optimizer/tensors/weight/w"][0] == 1 - 2**-12


if __name__ == "__main__":
    trained, last = sgd(3)[1], fusestep.BackgroundSaver()
    trained.step()
    last.save(trained, sys.argv[1])
