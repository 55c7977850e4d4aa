# SPDX-License-Identifier: Apache-2.0
"""`fusestep` on NumPy arrays. Expected values come from the rules' formulas."""

import dataclasses
import gc
import os
import subprocess
import sys
import weakref

import h5py
import numpy as np
import pytest
import torch
from checkout import CHECKOUT, needs_checkout
from numpy.testing import assert_allclose, assert_array_equal

import fusestep

EXAMPLES = CHECKOUT / "examples" / "python"


def one_tensor(rule, weight=(1.0, 1.0), gradient=(3.0, 4.0), dtype=np.float32, **options):
    w, dw = np.array([weight], dtype), np.array([gradient], dtype)
    return fusestep.Optimizer([fusestep.Group("g", rule).add("w", w, dw)], **options), w, dw


def first_moment(optimizer, like):
    moment = np.empty(like.shape, np.float32)
    optimizer.read_state("w", "first_moment", moment)
    return moment


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (fusestep.Adam(lr=0.1, weight_decay=0.5), 0.85),
        (fusestep.Lion(lr=0.1), 0.9),
        (fusestep.Lamb(lr=0.1, weight_decay=0.5), 0.9),
        (fusestep.Sgd(lr=0.1, momentum=0.5, nesterov=True), 1 - 0.1 * 1.5 * 3),
        (fusestep.Muon(lr=0.1, ns_steps=1), 1 - 0.06 * (3.4445 - 4.775 + 2.0315)),
        (fusestep.Muon(lr=0.1, ns_steps=2, ns_schedule=((0.5, 0, 0), (0, 2, 0))), 1 - 0.06 * 0.25),
    ],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [("f8", 1e-6), ("f4", 1e-6), ("f2", 5e-4)])
def test_each_rule_updates_the_callers_array(rule, expected, dtype, tolerance):
    optimizer, w, _ = one_tensor(rule, dtype=dtype)
    optimizer.step()
    assert abs(float(w[0, 0]) - expected) < tolerance
    assert optimizer.rule("g") == rule


@pytest.mark.parametrize("schedule", [[(1, 2)], [(1, 2, 3)] * 17, (1, 2, 3)])
def test_a_schedule_of_the_wrong_shape_is_refused(schedule):
    with pytest.raises(fusestep.Error, match=r"ns_schedule is .* at most 16 rows of 3"):
        one_tensor(fusestep.Muon(ns_schedule=schedule))


def test_a_step_can_zero_the_gradients():
    optimizer, w, dw = one_tensor(fusestep.Sgd(lr=1))
    optimizer.step(zero_grad=True)
    assert_array_equal(w, [[-2, -3]])
    assert not dw.any()


def test_eight_bit_moments_are_close_but_rounded():
    gradient = np.random.default_rng(0).normal(size=8192).astype("f4")
    group = fusestep.Group("g", fusestep.Adam(), moments="int8")
    optimizer = fusestep.Optimizer([group.add("w", np.zeros_like(gradient), gradient)])
    optimizer.step()
    moment = first_moment(optimizer, gradient)
    # Three bits of mantissa, down to 2**-14 of the largest neighbour.
    np.testing.assert_allclose(moment, 0.1 * gradient, rtol=2**-3, atol=2**-14)
    assert not (moment.view("u4") % 2**20).any()


def test_unscaling_clipping_and_overflow():
    scaling = fusestep.LossScaling(initial=1024)
    optimizer, w, dw = one_tensor(
        fusestep.Adam(), gradient=(3072, 4096), clip_norm=1.0, loss_scaling=scaling
    )
    optimizer.step()
    assert optimizer.report().gradient_norm == pytest.approx(5)
    assert_allclose(first_moment(optimizer, w), [[0.06, 0.08]], rtol=1e-5)
    dw[0, 1] = np.inf
    optimizer.step()
    report = optimizer.report()
    assert (report.outcome, report.non_finite_tensor, report.loss_scale) == ("skipped", "w", 512)


def test_windows_schedules_and_the_two_halves_of_a_step():
    window = fusestep.Accumulation(calls=3, mean=True)
    optimizer, w, _ = one_tensor(fusestep.Sgd(lr=1.0), accumulation=window)
    optimizer.set_schedule("g", fusestep.Schedule(warmup_steps=4))
    assert optimizer.scheduled_learning_rate("g") == 0.25
    optimizer.step()
    assert optimizer.report().outcome == "accumulating"
    optimizer.close_window(gradient_multiplier=2)
    assert_array_equal(w, [[-0.5, -1]])
    optimizer.measure(last_in_window=True)
    assert optimizer.report().gradient_norm == 5
    optimizer.apply(veto=True)
    assert (optimizer.report().steps, optimizer.report().skips) == (1, 1)


def test_groups_bounds_layouts_and_rebinding():
    optimizer, w, _ = one_tensor(fusestep.Lion(lr=0.25))
    v = np.ones((2, 3), order="F")
    optimizer.add_group(fusestep.Group("h", fusestep.Sgd(lr=1), lower_bound=-2).add("v", v, None))
    gradient = np.asfortranarray(np.arange(6.0).reshape(2, 3))
    gradient.flags.writeable = False
    optimizer.rebind(fusestep.Binding(k, gradient=g) for k, g in [("w", None), ("v", gradient)])
    optimizer.step()
    assert_array_equal(w, [[1, 1]])
    assert_array_equal(v, [[1, 0, -1], [-2, -2, -2]])
    assert (optimizer.step_count("w"), optimizer.step_count("v")) == (0, 1)


def test_arrays_live_as_long_as_the_optimizer_and_no_longer():
    optimizer, w, _ = one_tensor(fusestep.Adam())
    watcher = weakref.ref(w)
    del w
    assert watcher() is not None
    del optimizer
    gc.collect()
    assert watcher() is None


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("weight", "words"),
    [
        (np.lib.stride_tricks.as_strided(np.zeros(4), strides=[0]), "repeats an element"),
        (read_only(np.zeros(4)), "const"),
        (np.zeros(4, np.int32), "int32"),
        (np.zeros(4, bool), "expected fp64, fp32"),
        (np.zeros((1,) * 9), "9 axes"),
        ([0.0] * 4, "list that exports no memory"),
    ],
)
def test_unfit_weights_are_refused_by_name(weight, words):
    with pytest.raises(fusestep.Error, match=f'tensor "w".*{words}'):
        fusestep.Optimizer([fusestep.Group("g", fusestep.Adam()).add("w", weight, None)])


@pytest.mark.parametrize(
    ("group", "words"),
    [
        (fusestep.Group("g", fusestep.Adam(lr=-1)), "lr is -1"),
        (fusestep.Group("g", fusestep.Adam(lr="fast")), "lr is 'fast', expected a number"),
        (fusestep.Group("g", "adam"), "the rule is 'adam'"),
        (fusestep.Group("g", fusestep.Adam(), master="fp32"), "expected one of 'float32'"),
    ],
)
def test_unfit_settings_are_refused_by_name(group, words):
    with pytest.raises(fusestep.Error, match=words):
        fusestep.Optimizer([group])


def test_a_checkpoint_continues_to_the_bit(tmp_path):
    folder = fusestep.Folder(tmp_path / "run", keep=1)
    first, w, _ = one_tensor(fusestep.Lamb(lr=0.1))
    assert not fusestep.load(first, folder).loaded
    first.step()
    own = {"epoch": 3, "loss": 0.5, "data": "shard 7"}
    path = fusestep.save(first, folder, values=own, arrays={"order": np.arange(4)}).path
    assert h5py.is_hdf5(path)
    first.step()

    second, v, _ = one_tensor(fusestep.Lamb(), weight=(0, 0))
    order = np.zeros(4, np.int64)
    with pytest.raises(fusestep.Error, match=r"lr is 0\.001 in the program and 0\.1 in the file"):
        fusestep.load(second, folder)
    result = fusestep.load(second, folder, arrays={"order": order}, keep_settings=False)
    assert len(result.replaced_settings) == 1
    second.step()
    assert (result.path, result.values) == (path, own)
    assert_array_equal(order, np.arange(4))
    assert_array_equal(v, w)
    assert dataclasses.asdict(second.report()) == dataclasses.asdict(first.report())


def test_scalars_are_saved_as_the_numbers_they_hold(tmp_path):
    optimizer, path = one_tensor(fusestep.Adam())[0], tmp_path / "run.h5"
    own = {"loss": np.float32(0.5), "mean": np.array(2.25), "seen": np.uint64(2**63 - 1)}
    fusestep.save(optimizer, path, values=own)
    assert fusestep.load(optimizer, path).values == {"loss": 0.5, "mean": 2.25, "seen": 2**63 - 1}
    for unfit in 2**63, b"1", None, np.complex64(1j), np.arange(3.0):
        with pytest.raises(fusestep.Error, match='entry "seed" is'):
            fusestep.save(optimizer, path, values={"seed": unfit})


def run_python(*arguments):
    """Runs Python with OMP_PROC_BIND unset, which Kokkos would normally warn about."""
    environment = {k: v for k, v in os.environ.items() if k != "OMP_PROC_BIND"}
    result = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )
    return result.returncode, result.stdout, result.stderr


@needs_checkout
def test_the_example():
    assert run_python(EXAMPLES / "least_squares.py") == (0, "w = 3.000\n", "")


def test_it_needs_no_torch_starts_no_mpi_and_exits_in_silence():
    script = """if True:
        import sys
        sys.modules["torch"] = None
        import fusestep, mpi4py, numpy
        group = fusestep.Group("g", fusestep.Adam()).add("w", numpy.ones(4), numpy.ones(4))
        group.cycle = cycle = [fusestep.Optimizer([group]), group]
        cycle[0].step()
        mpi4py.rc.initialize = False
        from mpi4py import MPI
        assert not MPI.Is_initialized()
        try:
            fusestep.Optimizer([group], sharding=fusestep.Sharding(MPI.COMM_WORLD))
        except fusestep.Error as error:
            print(error)
    """
    refusal = "sharding: MPI is not running, expected MPI_Init first\n"
    assert run_python("-c", script) == (0, refusal, "")


@pytest.mark.cpu(reason="only a step on the CPU has threads")
def test_it_leaves_the_thread_count_of_torch_alone():
    script = """if True:
        import torch
        torch.set_num_threads(3)
        import fusestep
        w, dw = torch.ones(100_000), torch.ones(100_000)
        optimizer = fusestep.Optimizer([fusestep.Group("g", fusestep.Lion(lr=1)).add("w", w, dw)])
        optimizer.step()
        print(torch.get_num_threads())
        torch.set_num_threads(2)
        optimizer.step()
        print(torch.get_num_threads(), w.unique().tolist())
    """
    assert run_python("-c", script) == (0, "3\n2 [-1.0]\n", "")


def test_averages_norms_and_a_stable_phase():
    w, dw = np.ones(2), np.array([3.0, 4.0])
    schedule = fusestep.Schedule(decay="linear", stable_steps=1, total_steps=2)
    average = fusestep.Average(decay=0.75)
    group = fusestep.Group("g", fusestep.Sgd(lr=1), schedule=schedule, average=average)
    optimizer = fusestep.Optimizer([group.add("w", w, dw)], clip_norm=5, clip_eps=5)
    optimizer.step()
    assert optimizer.report().tensor_norms == {}
    optimizer.step(tensor_norms=True)
    assert optimizer.report().tensor_norms == {"w": fusestep.TensorNorms(5, 1.25**0.5, 2.5, 0)}

    averaged = np.empty(2)
    optimizer.read_state("w", "average", averaged)
    assert averaged[1] == -0.375
    optimizer.swap_averages()
    assert_array_equal(w, averaged)
    with pytest.raises(fusestep.Error, match="swapped in"):
        optimizer.step()
    optimizer.swap_averages()
    assert_array_equal(w, [-2, -3])
    with pytest.raises(fusestep.Error, match=r"average is 0\.9, expected a fusestep\.Average"):
        fusestep.Optimizer([fusestep.Group("g", fusestep.Sgd(), average=0.9)])


@pytest.mark.cpu("the optimizer has no stream")
@pytest.mark.parametrize("lazy", [lambda x: x.conj(), lambda x: x.conj().imag])
def test_a_lazy_tensor_is_refused(lazy):
    gradient = lazy(torch.tensor([1j]))
    group = fusestep.Group("g", fusestep.Sgd()).add("w", torch.zeros_like(gradient), gradient)
    with pytest.raises(fusestep.Error, match=r"gradient.*resolve_conj"):
        fusestep.Optimizer([group])


def test_an_array_that_its_library_holds_immutable_is_no_weight():
    class ArrayImpl(np.ndarray):
        __module__ = "jaxlib._jax"

    frozen, weight = np.ones(2).view(ArrayImpl), np.ones(2)
    with pytest.raises(fusestep.Error, match="read-only"):
        fusestep.Optimizer([fusestep.Group("g", fusestep.Sgd()).add("w", frozen, None)])
    mask = np.array([True, False])
    group = fusestep.Group("g", fusestep.Sgd(lr=1)).add("w", weight, frozen, step_factor=mask)
    fusestep.Optimizer([group]).step()
    assert weight.tolist() == [0, 1]
