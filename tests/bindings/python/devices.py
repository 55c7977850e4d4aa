# SPDX-License-Identifier: Apache-2.0
"""The device of the PyTorch tests: `cuda` where the build and the machine have one, or else `cpu`.

FUSESTEP_TEST_DEVICE names it instead, and the run fails if that device cannot be used.
"""

import os
import sys
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from fusestep.torch import _tensors

REQUESTED = os.environ.get("FUSESTEP_TEST_DEVICE", "")


def _choose():
    if not _tensors.is_served(torch.device("cuda")):
        lack = "this build of FuseStep does not serve PyTorch's GPUs"
    else:
        lack = None if torch.cuda.is_available() else "PyTorch finds no GPU"
    if REQUESTED not in ("", "cpu", "cuda"):
        raise pytest.UsageError(f"FUSESTEP_TEST_DEVICE is {REQUESTED!r}, expected cpu or cuda")
    if REQUESTED == "cuda" and lack:
        raise pytest.UsageError(f"FUSESTEP_TEST_DEVICE is cuda, but {lack}")
    return REQUESTED or ("cpu" if lack else "cuda")


DEVICE = _choose()
ON_GPU = DEVICE != "cpu"

_FACTORIES = {
    *(torch.tensor, torch.empty, torch.zeros, torch.ones, torch.full, torch.arange),
    *(torch.rand, torch.randn, torch.randint),
}
_CALLERS = "test_", "twins", "__main__", "torch.nn.modules."


class Placement(TorchFunctionMode):
    """Puts the new tensors of the tests and their models on a device.

    PyTorch's default device would also move those of FuseStep and of PyTorch's optimizers, and so
    hide a tensor that a user's program gets on the wrong device.
    """

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if (
            torch.compiler.is_compiling()  # which cannot trace the rest
            or function not in _FACTORIES
            or keywords.get("device") is not None
            or not sys._getframe(1).f_globals.get("__name__", "").startswith(_CALLERS)
        ):
            return function(*arguments, **keywords)
        if keywords.get("generator") is not None:  # a CPU's, so all devices get the same numbers
            return function(*arguments, **keywords).to(self.device)
        return function(*arguments, **keywords | {"device": self.device})


@contextmanager
def on_device():
    """Surrounds a test or a script."""
    if not ON_GPU:
        yield
        return
    with Placement(DEVICE), pytest.MonkeyPatch.context() as patch:
        # PyTorch's optimizers are the references. This keeps them on the loop that a CPU takes.
        optimizers = sys.modules["torch.optim.optimizer"]
        patch.setattr(optimizers, "_get_foreach_kernels_supported_devices", list)
        yield


def foreign_alias(tensor):
    """The tensor's memory as another library has it, whose writes PyTorch does not count."""
    return tensor.numpy() if tensor.is_cpu else torch.from_dlpack(tensor.detach())


def choose_gpu(rank):
    if ON_GPU:
        torch.cuda.set_device(rank % torch.cuda.device_count())


@contextmanager
def process_group(folder, rank, ranks):
    """Joins the ranks of this machine. DTensors on a GPU need NCCL, as gloo cannot gather them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        if ON_GPU and torch.cuda.device_count() < ranks:
            patch.setenv("NCCL_HOSTID", f"rank{rank}")  # NCCL refuses a host's ranks on one GPU
        backend = "cpu:gloo,cuda:nccl" if ON_GPU else "gloo"
        dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=ranks)
        yield
        dist.destroy_process_group()


# Each folder's conftest.py imports the rest.


@pytest.fixture(autouse=True)
def device(request):
    if request.node.get_closest_marker("cpu"):
        yield "cpu"
    else:
        with on_device():
            yield DEVICE


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu(reason): the test is about tensors on the CPU")


def pytest_collection_modifyitems(config, items):
    if REQUESTED == "cuda":
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("cpu")])
        items[:] = [item for item in items if not item.get_closest_marker("cpu")]


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"PyTorch's device: {DEVICE}")
