# SPDX-License-Identifier: Apache-2.0
"""Starting and finalising Kokkos, and arrays on the build's device."""

import ctypes
import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch

import fusestep
from fusestep import _native

OPTIMIZER = """
import numpy as np, fusestep
w, dw = np.zeros(3), np.ones(3)
optimizer = fusestep.Optimizer([fusestep.Group("g", fusestep.Sgd(lr=1)).add("w", w, dw)])
optimizer.step()
"""


def run(*parts, **environment):
    """The lines that a program prints under a Kokkos tool. It must end cleanly."""
    environment = os.environ | {"KOKKOS_TOOLS_LIBS": os.environ["FUSESTEP_TEST_TOOL"]} | environment
    code = "\n".join(map(textwrap.dedent, parts))
    result = subprocess.run(
        [sys.executable, "-Wignore", "-uc", code], env=environment, capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.splitlines()


def test_a_profiler_writes_its_results_after_the_last_exit_handler():
    register = "import atexit; atexit.register(lambda: (optimizer.step(), print(w[0])))"
    assert run(register, OPTIMIZER) == ["-2.0", "the tool saw kernels"]


def test_an_optimizer_that_is_never_freed_does_not_spoil_the_exit():
    leak = "import ctypes; ctypes.pythonapi.Py_IncRef(ctypes.py_object(optimizer))"
    assert run(OPTIMIZER, leak) == ["the tool saw kernels"]


def test_a_forked_child_leaves_kokkos_to_its_parent():
    fork = """
        import os, sys
        if os.fork() == 0:
            sys.exit()
        print(os.wait()[1])
    """
    assert run(OPTIMIZER, fork) == ["0", "the tool saw kernels"]


def test_no_gpu_is_chosen_before_the_first_step():
    """Kokkos starts on one GPU, so it must wait until the model has been moved."""
    construct = """
        import torch, fusestep.torch
        optimizer = fusestep.torch.FusedAdam([torch.nn.Parameter(torch.ones(1))])
        optimizer.load_state_dict(optimizer.state_dict())
        print(optimizer.report().outcome)
    """
    assert run(construct) == ["none"]


class Relabelled:
    """A NumPy array that says that it is on a DLPack device."""

    def __init__(self, array, device_type, device_id=0):
        self.array, self.device = array, (device_type, device_id)

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, **_):
        capsule = self.array.__dlpack__()
        address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
            ("PyCapsule_GetPointer", ctypes.pythonapi)
        )
        # A DLTensor starts with its data pointer, and goes on with its device.
        device = address_in(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
        (ctypes.c_int32 * 2).from_address(device)[:] = self.device
        return capsule


ONE_API = 14


@pytest.fixture
def on_device():
    """Makes an array on the build's device, and a function that reads it."""
    if _native.gpu in ("cuda", "hip") and torch.cuda.is_available():
        return lambda values: ((t := torch.tensor(values, device="cuda")), t.tolist)
    if _native.gpu == "sycl" and "cpu" in os.environ.get("ONEAPI_DEVICE_SELECTOR", ""):
        return lambda values: (Relabelled(a := np.float32(values), ONE_API), a.tolist)
    pytest.skip("needs PyTorch's GPU, or SYCL with ONEAPI_DEVICE_SELECTOR=opencl:cpu")


def test_arrays_on_the_device_are_updated_there(on_device, tmp_path):
    (w, read_w), (dw, _), (m, read_m) = map(on_device, ([1.0, 2.0], [4.0, 8.0], [0.0, 0.0]))
    group = fusestep.Group("g", fusestep.Sgd(lr=0.25, momentum=0.5)).add("w", w, dw)
    optimizer = fusestep.Optimizer([group])
    optimizer.step()
    fusestep.save(optimizer, tmp_path / "run.h5")
    optimizer.step()
    optimizer.read_state("w", "first_moment", m)
    assert (read_w(), read_m()) == ([-1.5, -3], [6, 12])
    fusestep.load(optimizer, tmp_path / "run.h5")
    assert read_w() == [0, 0]

    on_host = fusestep.Group("h", fusestep.Sgd()).add("v", np.ones(2, np.float32), None)
    with pytest.raises(fusestep.Error, match="Host memory"):
        optimizer.add_group(on_host)


def test_an_optimizer_serves_one_gpu(on_device):
    w, _ = on_device([1.0])
    optimizer = fusestep.Optimizer([fusestep.Group("g", fusestep.Sgd()).add("w", w, None)])
    elsewhere = Relabelled(np.ones(1, np.float32), w.__dlpack_device__()[0], 77)
    with pytest.raises(fusestep.Error, match="is on GPU 77, expected GPU 0"):
        optimizer.rebind([fusestep.Binding("w", gradient=elsewhere)])
    with pytest.raises(fusestep.Error, match="no GPU 77"):
        fusestep.Optimizer([fusestep.Group("g", fusestep.Sgd()).add("w", elsewhere, None)])


@pytest.mark.skipif(_native.gpu != "sycl", reason="needs a SYCL build")
def test_a_process_group_says_that_sycl_arrays_pass_through_the_host(on_device, tmp_path):
    (w, read_w), (dw, _) = map(on_device, ([1.0, 2.0], [4.0, 8.0]))
    group = fusestep.Group("g", fusestep.Sgd(lr=0.25)).add("w", w, dw)
    distributed = torch.distributed
    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        with pytest.warns(UserWarning, match="through the host"):
            sharding = fusestep.Sharding(distributed.group.WORLD)
            optimizer = fusestep.Optimizer([group], sharding=sharding)
        optimizer.step()
    finally:
        distributed.destroy_process_group()
    assert read_w() == [0, 0]


FORK_AND_STEP = """
    import os, signal
    if os.fork() == 0:
        signal.alarm(60)
        try:
            optimizer.step()
            print(w[0])
        except fusestep.Error as error:
            print(error)
        os._exit(0)
    print(os.wait()[1])
    optimizer.step()
    print(w[0])
"""


def test_a_forked_child_steps_or_is_told_why_not():
    child, *parent = run(OPTIMIZER, FORK_AND_STEP, OMP_NUM_THREADS="2")
    assert "was forked" in child if _native.gpu else child == "-2.0"
    assert parent[:2] == ["0", "-2.0"]


@pytest.mark.parametrize(
    "setup",
    [
        OPTIMIZER,
        """
        import torch, fusestep.torch
        w = torch.nn.Parameter(torch.ones(100_000))
        w.grad = torch.ones_like(w)
        optimizer = fusestep.torch.FusedAdam([w])
        """,
    ],
    ids=["arrays", "torch"],
)
def test_python_exits_cleanly_while_a_daemon_thread_steps(setup):
    daemon = """
        import threading
        has_stepped = threading.Event()
        def work():
            while True:
                optimizer.step()
                if optimizer.report().steps > 10:
                    has_stepped.set()
        threading.Thread(target=work, daemon=True).start()
        has_stepped.wait()
    """
    assert run(setup, daemon) == ["the tool saw kernels"]


def test_a_world_of_one_under_torchrun_is_refused():
    shard = """
        from mpi4py import MPI
        for comm in MPI.COMM_WORLD, MPI.COMM_WORLD.Dup(), MPI.COMM_SELF:
            try:
                fusestep.Optimizer([], sharding=fusestep.Sharding(comm))
            except fusestep.Error as error:
                print("pass the process group" in str(error))
    """
    assert run(OPTIMIZER, shard, RANK="1", WORLD_SIZE="2")[:-1] == ["True", "True"]


def test_python_and_the_tool_describe_the_same_build():
    tool = subprocess.check_output([os.environ["FUSESTEP_INSPECT"], "--version"], text=True)
    assert tool == fusestep.build_info() + "\n"
    title, *lines = tool.splitlines()
    assert title == f"FuseStep {fusestep.__version__}"
    parts = dict(line.split(": ", 1) for line in lines)
    assert (parts["backend"].lower() == _native.gpu) == bool(_native.gpu)
    assert {"commit", "MPI", "HDF5", "Kokkos Kernels", "BLAS", "NCCL"} <= parts.keys()
