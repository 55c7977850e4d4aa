# SPDX-License-Identifier: Apache-2.0
"""Strided and complex arrays, and limits for each cell, against NumPy and PyTorch."""

import h5py
import numpy as np
import pytest
import torch

import fusestep
from fusestep.torch import FusedAdam


def descending(weight, gradient, **options):
    group = fusestep.Group("g", fusestep.Sgd(lr=0.5)).add("w", weight, gradient, **options)
    return fusestep.Optimizer([group])


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64, np.complex128])
@pytest.mark.parametrize(
    "cut", [np.s_[1:-1, 1:-1, 1:-1], np.s_[..., 2], np.s_[::-2, 3, ::3], np.s_[:, None, 2:2]]
)
def test_any_slice_is_updated_in_place(dtype, cut):
    field = np.arange(210).reshape(5, 6, 7).astype(dtype)
    gradient = np.asfortranarray(field[cut] * (2 - 4j if np.iscomplexobj(field) else 2))
    expected = field.copy()
    expected[cut] -= 0.5 * gradient
    descending(field[cut], gradient).step()
    assert np.array_equal(field, expected)


def test_each_cell_has_its_factor_and_bounds():
    weight, mask = np.zeros((2, 3)), np.array([[1, 0, 0.25], [1, 1, 1]])
    lower = np.broadcast_to([[-9.0], [-1.0]], (2, 3))
    upper = np.full((2, 3), 1.5)
    gradient = np.array([[8.0, 8, -8], [8, 1, -8]])
    descending(weight, gradient, lower_bound=lower, upper_bound=upper, step_factor=mask).step()
    assert weight.tolist() == [[-4, 0, 1], [-1, -0.5, 1.5]]
    with pytest.raises(
        fusestep.Error, match=r'"w": the step_factor has one axis.*\(2, 3\).*broadcast_to'
    ):
        descending(weight, gradient, step_factor=mask[0])


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_complex_weights_follow_pytorch_and_h5py_reads_them_as_complex(tmp_path, dtype):
    torch.manual_seed(0)
    theirs = torch.randn(3, 4, dtype=dtype, requires_grad=True)
    theirs.grad = torch.randn(3, 4, dtype=dtype)
    weight = np.asfortranarray(theirs.numpy(force=True).copy())
    group = fusestep.Group("g", fusestep.Adam(lr=0.1)).add("w", weight, theirs.grad.cpu())
    ours, peer = fusestep.Optimizer([group]), torch.optim.Adam([theirs], lr=0.1)
    for _ in range(3):
        ours.step()
        peer.step()
    fusestep.save(ours, tmp_path / "arrays.h5")
    FusedAdam([("w", theirs)]).save(tmp_path / "class.h5")

    for name in "arrays", "class":
        with h5py.File(tmp_path / f"{name}.h5") as file:
            stored = file["optimizers/optimizer/tensors/weight/w"][...]
            assert stored.dtype == weight.dtype
            assert file.attrs["version"] == 3
            np.testing.assert_allclose(stored, theirs.detach().cpu(), rtol=1e-5)
    with h5py.File(tmp_path / "arrays.h5") as file:
        moment = file["optimizers/optimizer/tensors/first_moment/w"][...]
        np.testing.assert_allclose(moment, peer.state[theirs]["exp_avg"].cpu(), rtol=1e-5)


def test_schedule_free_has_named_state_and_goes_back_to_a_snapshot():
    weight = np.ones(3)
    group = fusestep.Group("g", fusestep.ScheduleFree(lr=0.25, eps=0)).add("w", weight, np.ones(3))
    optimizer = fusestep.Optimizer([group])
    optimizer.step()
    snapshot = optimizer.snapshot()
    optimizer.step()
    optimizer.swap_averages()
    np.testing.assert_allclose(weight, 0.625)
    optimizer.swap_averages()
    optimizer.write_state("w", "weight_sum", np.array(7.0))
    optimizer.restore(snapshot)
    z, weight_sum = np.empty(3), np.empty(())
    optimizer.read_state("w", "z", z)
    optimizer.read_state("w", "weight_sum", weight_sum)
    np.testing.assert_allclose([weight, z], 0.75)
    assert weight_sum == 0.0625
    assert optimizer.snapshot(snapshot) is snapshot
    with pytest.raises(fusestep.Error, match="another optimizer"):
        fusestep.Optimizer([group]).restore(snapshot)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_a_step_factor_may_be_integers_of_any_type(dtype, order):
    counts = np.arange(40 * 30).reshape(40, 30) % 4 - (dtype[0] == "i")
    weight, gradient = np.zeros((40, 30)), np.ones((40, 30))
    group = fusestep.Group("g", fusestep.Sgd(lr=1))
    group.add("w", weight, gradient, step_factor=counts.astype(dtype, order=order))
    fusestep.Optimizer([group]).step()
    assert (weight == -counts).all()
