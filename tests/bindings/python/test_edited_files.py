# SPDX-License-Identifier: Apache-2.0
"""Checkpoints after what users do to them with h5py and h5repack."""

import os
import shutil
import subprocess
from pathlib import Path

import h5py
import numpy as np
import pytest
from checkout import CHECKOUT, needs_checkout

import fusestep

TENSORS = "optimizers/optimizer/tensors"
FIRST_RELEASE = CHECKOUT / "tests" / "checkpoint" / "version_1.h5"


def adam(name="w", value=0.0):
    weight = np.full((3, 4), value, np.float32)
    group = fusestep.Group("all", fusestep.Adam(lr=0.5)).add(name, weight, np.ones_like(weight))
    return weight, fusestep.Optimizer([group])


def inspect(*arguments):
    return subprocess.run(
        [os.environ["FUSESTEP_INSPECT"], *arguments], capture_output=True, text=True
    )


def repack(path, *options):
    if not shutil.which("h5repack"):
        pytest.skip("HDF5's tools are not installed")
    subprocess.run(["h5repack", *options, path, f"{path}.packed"], check=True)
    Path(f"{path}.packed").replace(path)


def annotate(path, places):
    with h5py.File(path, "r+") as file:
        for place in places:
            node = file[place]
            node.attrs.update(note="best", score=0.5, count=3, history=[1, 2], flag=True)
            if isinstance(node, h5py.Group):
                node["losses"] = np.arange(5.0)
                node["text"] = "a remark"
                node["alias"] = h5py.SoftLink("/nowhere")
                node.create_group("100% plots").attrs["size"] = 1


def all_paths(path):
    with h5py.File(path) as file:
        found = ["/"]
        file.visit(found.append)
    return found


@pytest.mark.parametrize("is_repacked", [False, True])
@pytest.mark.parametrize("entries", [1, 1000])  # the list of names is an attribute or a dataset
def test_additions_anywhere_are_ignored(tmp_path, is_repacked, entries):
    folder, values = fusestep.Folder(tmp_path), {f"value {k}": k for k in range(entries)}
    fusestep.save(adam(value=1)[1], folder)
    newest = fusestep.save(adam(value=2)[1], folder, values=values).path
    if is_repacked:
        repack(newest, "-m", "1", "-f", "GZIP=1")
    annotate(newest, all_paths(newest))
    with h5py.File(newest, "r+") as file:
        file["entries/résultats"] = 1
    weight, optimizer = adam()
    result = fusestep.load(optimizer, folder)
    assert (result.path, result.values, result.extra) == (newest, values, [])
    assert (weight == 2).all()


@needs_checkout
@pytest.mark.parametrize("is_repacked", [False, True])
def test_additions_to_a_file_of_the_first_release_are_ignored(tmp_path, is_repacked):
    path = shutil.copy(FIRST_RELEASE, tmp_path)
    if is_repacked:
        repack(path)
    annotate(path, ["/"] if is_repacked else all_paths(path))
    weight = np.zeros((2, 3), np.float32)
    optimizer = fusestep.Optimizer(
        [fusestep.Group("dense", fusestep.Adam()).add("fc/w", weight, None)]
    )
    result = fusestep.load(optimizer, path, restore="weights", allow_extra=True)
    assert (result.values, result.extra) == ({"epoch": 3, "loss": 0.25, "run": "first"}, ["b"])
    np.testing.assert_allclose(weight.flatten(), np.arange(6) + 0.875, rtol=1e-6)


@pytest.mark.parametrize("is_repacked", [False, True])
def test_an_edit_is_refused_until_the_file_is_resealed(tmp_path, is_repacked):
    path, copy = tmp_path / "run.h5", tmp_path / "copy.h5"
    fusestep.save(adam(value=1)[1], path, values={"run": "first", "old": 1, "long": "a" * 5000})
    if is_repacked:
        repack(path, "-L", "-m", "1", "-f", "GZIP=1")
    with h5py.File(path, "r+") as file:
        file[f"{TENSORS}/weight/w"][1, 2] = 7
    with pytest.raises(fusestep.Error, match=r"weight/w.*checksum.*--reseal"):
        fusestep.load(adam()[1], path)
    with h5py.File(path, "r+") as file:
        file["optimizers/optimizer/groups/all"].attrs["lr"] = np.float32(0.25)
        file["entries"].attrs["run"] = "second"
        file["entries"].attrs["note"] = "mine"
        del file["entries"].attrs["old"]
        for kind in file[TENSORS].values():
            kind.move("w", "renamed")
    with pytest.raises(fusestep.Error, match=r"settings.*--reseal"):
        fusestep.load(adam()[1], path)

    before = path.read_bytes()
    assert inspect("--reseal", path, copy).returncode == 0
    assert path.read_bytes() == before
    weight, optimizer = adam("renamed")
    assert fusestep.load(optimizer, copy).values == {"run": "second", "long": "a" * 5000}
    assert (weight[1, 2], weight.sum(), optimizer.rule("all").lr) == (7, 18, 0.25)
    with h5py.File(copy) as file:
        assert file["entries"].attrs["note"] == "mine"
    assert "exists" in inspect("--reseal", path, copy).stderr
    assert inspect("--reseal", path).returncode == 2


@needs_checkout
def test_a_file_of_the_first_release_can_be_resealed(tmp_path):
    path = shutil.copy(FIRST_RELEASE, tmp_path)
    with h5py.File(path, "r+") as file:
        file["entries"].attrs["epoch"] = 4
    assert "--reseal" in inspect("--verify", path).stderr
    assert inspect("--reseal", path, tmp_path / "copy.h5").returncode == 0
    assert "epoch=4" in inspect(tmp_path / "copy.h5").stdout


def test_a_filter_that_we_do_not_read_is_no_damage(tmp_path):
    folder = fusestep.Folder(tmp_path)
    newest = [fusestep.save(adam()[1], folder).path for _ in range(2)][-1]
    with h5py.File(newest, "r+") as file:
        del file[f"{TENSORS}/first_moment/w"]
        file.create_dataset(f"{TENSORS}/first_moment/w", data=adam()[0], compression="lzf")
    with pytest.raises(fusestep.Error, match=r"000002.*filter 32000"):
        fusestep.load(adam()[1], folder)


def test_paths_and_damaged_names_need_not_be_utf8(tmp_path):
    folder = fusestep.Folder(tmp_path / os.fsdecode(b"run\xff"))
    values = {"text": "a\udcffb"}
    older, newer = (fusestep.save(adam()[1], folder, values=values).path for _ in range(2))
    assert Path(newer).parent == folder.path
    damaged = Path(newer).read_bytes().replace(b"first_moment", b"first\xffmoment")
    Path(newer).write_bytes(damaged)
    result = fusestep.load(adam()[1], folder)
    assert (result.path, result.values, list(result.passed_over)) == (older, values, [newer])
    with pytest.raises(fusestep.Error, match=r"run\\xff"):
        fusestep.load(adam()[1], newer)


@pytest.mark.parametrize(
    ("place", "name", "value", "words"),
    [
        ("groups/all", "lr", "0.5", "lr is a string"),
        ("settings", "clip_norm", "1", "clip_norm is a string"),
        ("", "steps", "3", "steps is a string"),
        ("", "steps", 2**63 - 1, r"at most 2\^62"),
        ("tensors/weight/w", "steps", 2**63 - 1, r"at most 2\^62"),
    ],
)
def test_a_resealed_setting_of_the_wrong_kind_is_refused(tmp_path, place, name, value, words):
    path, copy = tmp_path / "run.h5", tmp_path / "copy.h5"
    fusestep.save(adam()[1], path)
    with h5py.File(path, "r+") as file:
        file[f"optimizers/optimizer/{place}"].attrs[name] = value
    assert inspect("--reseal", path, copy).returncode == 0
    with pytest.raises(fusestep.Error, match=words):
        fusestep.load(adam()[1], copy)


def test_a_list_of_more_names_than_the_file_can_hold_is_refused(tmp_path):
    path = tmp_path / "run.h5"
    fusestep.save(adam()[1], path)
    with h5py.File(path, "r+") as file:
        del file.attrs["fusestep_names"]
        file["fusestep_names"] = np.bytes_(b"a\n" * 15_000_000)
    with pytest.raises(fusestep.Error, match="lists 15000000 names"):
        fusestep.load(adam()[1], path)
