# SPDX-License-Identifier: Apache-2.0
"""Narrow state as it is stored, and `state_dict`s that share its memory."""

import copy
import io
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.nn import Parameter
from torch.profiler import profile
from torch.utils._pytree import tree_map_only
from twins import assert_same, holds, ones, parameters, signed_values, train

import fusestep
from fusestep.torch import AdamW, FusedAdam, FusedMuon


def narrow(size=100_000, **options):
    params = parameters(torch.bfloat16, [(size,)])
    optimizer = AdamW(params, **{"moments": "int8"} | options)
    train([optimizer], [params], range(2))
    return params[0], optimizer


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True), file.tell()


def allocated_by(work):
    """The bytes that PyTorch's allocator has given out, whether or not they were freed."""
    with profile(profile_memory=True) as profiler:
        work()
    events = profiler.profiler.kineto_results.events()
    return sum(max(each.nbytes(), 0) for each in events if each.name() == "[memory]")


def test_the_state_holds_the_stored_arrays_and_a_call_gives_their_values():
    param, optimizer = narrow()
    entry = optimizer.state[param]
    assert (entry["exp_avg"].dtype, entry["master_param"].dtype) == (torch.uint8, torch.int16)
    assert sum(array.nbytes for array in entry.values()) == 4.125 * param.numel() + 4
    for key in "exp_avg", "master_param":
        assert torch.equal(optimizer.read_state(param, key), signed_values(entry[key], param))

    optimizer.write_state(param, "exp_avg_sq", torch.full_like(param, 0.375))
    optimizer.write_state(param, "master_param", torch.full(param.shape, 1 + 2**-20))
    assert holds(optimizer.read_state(param, "exp_avg_sq"), 0.375, 0) and holds(param, 1, 0)
    assert holds(entry["master_param"], 8, 0)
    with pytest.raises(fusestep.Error, match=r"no 'average'.*exp_avg_sq"):
        optimizer.read_state(param, "average")
    with pytest.raises(fusestep.Error, match=r"expected.*shape \(100000,\)"):
        optimizer.write_state(param, "exp_avg", torch.ones(3))


@pytest.mark.parametrize("moments", ["full", "int8"])
def test_saving_allocates_nothing_and_loading_only_the_state(moments):
    param, optimizer = narrow(moments=moments)
    size = sum(array.nbytes for array in optimizer.state[param].values())

    def save_and_step():
        torch.save(optimizer.state_dict(), io.BytesIO())
        optimizer.step()

    assert allocated_by(save_and_step) < 0.01 * size or param.is_cuda
    saved, file_size = through_a_file(optimizer.state_dict())
    assert file_size < 1.02 * size
    resumed = AdamW([param], moments=moments)
    assert (
        size <= allocated_by(lambda: (resumed.load_state_dict(saved), resumed.step())) < 1.01 * size
    )


def test_a_large_workspace_comes_from_pytorchs_allocator():
    param = ones((512, 512))
    assert allocated_by(FusedMuon([param], ns_steps=1).step) > 3 * param.nbytes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("source", ["full", "bfloat16", "int8"])
@pytest.mark.parametrize("target", ["full", "bfloat16", "int8"])
def test_state_moves_between_formats_and_memory_orders(dtype, source, target):
    (param,) = parameters(dtype, [(4, 30, 5, 7)])
    param.data = param.data.contiguous(memory_format=torch.channels_last)
    first = AdamW([param], moments=source)
    train([first], [[param]], range(2))
    other = Parameter(param.detach().contiguous())
    second = AdamW([other], moments=target, master_weights=True)
    second.load_state_dict(through_a_file(first.state_dict())[0])
    tolerance = {"full": 0, "bfloat16": 2**-8, "int8": 1 / 8}[target]
    for key in "exp_avg", "exp_avg_sq":
        expected = first.read_state(param, key)
        assert (
            torch.equal(first.state_dict()["state"][0][key].to(expected.dtype) + 0, expected)
            or dtype.is_complex
        )
        assert (second.read_state(other, key) - expected).norm() <= tolerance * expected.norm()
    if dtype == torch.bfloat16:
        masters = (o.read_state(p, "master_param") for o, p in ((first, param), (second, other)))
        assert torch.equal(*masters)


def test_codes_follow_a_weight_into_another_memory_order():
    (param,) = parameters(shapes=[(4, 30, 5, 7)])
    optimizer = AdamW([param], moments="int8")
    train([optimizer], [[param]], range(2))
    before = optimizer.read_state(param, "exp_avg")
    param.data = param.data.contiguous(memory_format=torch.channels_last)
    assert (optimizer.read_state(param, "exp_avg") - before).norm() < 1e-3 * before.norm()


def test_a_master_whose_weight_was_rounded_to_even_becomes_a_remainder():
    param = ones(1, torch.bfloat16)
    optimizer = AdamW([param])
    optimizer.state[param]["master_param"] = torch.tensor([1 + 2**-8])
    assert optimizer.read_state(param, "master_param").item() == 1 + 2**-8 - 2**-23


def test_pytorch_goes_on_from_a_narrow_state_dict():
    param, optimizer = narrow()
    twin = Parameter(optimizer.read_state(param, "master_param"))
    peer = torch.optim.AdamW([twin])
    peer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    train([optimizer, peer], [[param], [twin]], [2], 2**-8)
    assert_same([optimizer.read_state(param, "master_param")], [twin])


@pytest.mark.filterwarnings("ignore::UserWarning:torch.distributed")
def test_a_distributed_checkpoint_in_the_background_has_the_values(tmp_path):
    param, optimizer = narrow()
    expected = {key: optimizer.read_state(param, key) for key in ("exp_avg", "master_param")}
    saving = dcp.async_save(optimizer.state_dict()["state"][0], checkpoint_id=tmp_path)
    optimizer.step()
    saving.result()
    loaded = {key: torch.zeros_like(values) for key, values in expected.items()}
    dcp.load(loaded, checkpoint_id=tmp_path)
    torch.testing.assert_close(loaded, expected, rtol=0, atol=0)


class Halved(torch.Tensor):
    """Stands for torchao's moments, whose memory does not hold their values."""

    @staticmethod
    def __new__(cls, halves):
        self = torch.Tensor._make_wrapper_subclass(cls, halves.shape, device=halves.device)
        self.halves = halves
        return self

    def dequantize(self):
        return 2 * self.halves

    @classmethod
    def __torch_dispatch__(cls, function, *_):
        raise NotImplementedError(function)


def test_moments_of_another_librarys_class_are_read_by_their_values():
    theirs, ours = parameters(), parameters()
    peer, fused = torch.optim.AdamW(theirs), AdamW(ours)
    train([peer, fused], [theirs, ours], range(2))
    saved = peer.state_dict()
    fused.load_state_dict(
        tree_map_only(torch.Tensor, lambda t: Halved(t / 2) if t.ndim else t, saved)
    )
    train([peer, fused], [theirs, ours], range(2, 4))


@pytest.mark.parametrize("form", ["pickle", "state_dict"])
def test_the_narrow_state_of_version_2_loads_for_good(form, device):
    """The file has a run after three steps, and its masters after one more."""
    saved = torch.load(Path(__file__).parent / "version_2.pt", device, weights_only=False)
    model, fused = saved["model"], saved["pickle"]
    if form == "state_dict":
        fused = FusedAdam(model, moments="int8")
        fused.load_state_dict(saved["state_dict"])
    train([fused], [model], [3])
    assert_same([fused.read_state(param, "master_param") for param in model], saved["masters"], 0)


@pytest.mark.parametrize("carry", [copy.deepcopy, lambda state: through_a_file(state)[0]])
def test_narrow_state_loads_for_another_type_but_not_for_another_shape(carry):
    param, optimizer = narrow(8192)
    wide = Parameter(param.detach().float())
    other = AdamW([wide])
    other.load_state_dict(carry(optimizer.state_dict()))
    assert torch.equal(other.read_state(wide, "exp_avg"), optimizer.read_state(param, "exp_avg"))
    with pytest.raises(ValueError, match=r"shape \(8192,\), expected \(64, 128\)"):
        AdamW([ones((64, 128))]).load_state_dict(carry(optimizer.state_dict()))
