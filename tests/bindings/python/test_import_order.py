# SPDX-License-Identifier: Apache-2.0
"""PyTorch's GPU libraries load before the extension's. A stand-in for PyTorch says when."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import fusestep
from fusestep import _native

FOR_CUDA, FOR_ROCM, FOR_CPU = "libtorch_cuda.so", "libtorch_hip.so", "libtorch_cpu.so"
REPORT = "import sys; print('second' if 'fusestep._native' in sys.modules else 'first')"


def import_beside(folder, library, torch_code=REPORT):
    (folder / "torch" / "lib").mkdir(parents=True)
    (folder / "torch" / "lib" / library).touch()
    (folder / "torch" / "__init__.py").write_text(torch_code)
    path = os.pathsep.join(map(str, (folder, Path(fusestep.__file__).parents[1])))
    command = [sys.executable, "-c", "import fusestep"]
    environment = os.environ | {"PYTHONPATH": path}
    return subprocess.check_output(command, env=environment, cwd=folder, text=True).split()


def imitate_build(folder, needed):
    """Our package, with an extension that names a library and ends the program."""
    (folder / "fusestep").mkdir()
    for source in Path(fusestep.__file__).parent.glob("*.py"):
        (folder / "fusestep" / source.name).symlink_to(source)
    (folder / "fusestep" / "_native.py").write_text(f"print('extension'); exit()  # {needed}")


@pytest.mark.parametrize(
    ("library", "needed", "is_first"),
    [
        (FOR_CUDA, "libnccl.so.2", True),
        (FOR_CUDA, "libcudart.so.13", True),
        (FOR_CUDA, "libfusestep.so.1", True),
        (FOR_ROCM, "librccl.so.1", True),
        (FOR_ROCM, "libamdhip64.so.6", True),
        (FOR_CUDA, "libgomp.so.1", False),
        (FOR_ROCM, "libnccl.so.2", False),
        (FOR_CPU, "libnccl.so.2", False),
    ],
)
def test_pytorch_comes_first_if_it_may_share_a_library(tmp_path, library, needed, is_first):
    imitate_build(tmp_path, needed)
    assert import_beside(tmp_path, library) == ["first"] * is_first + ["extension"]


def test_a_broken_pytorch_does_not_stop_the_import(tmp_path):
    imitate_build(tmp_path, "libnccl.so.2")
    assert import_beside(tmp_path, FOR_CUDA, REPORT + "; raise OSError") == ["first", "extension"]


@pytest.mark.parametrize(("library", "gpu"), [(FOR_CUDA, "cuda"), (FOR_ROCM, "hip")])
def test_this_build_imports_only_a_pytorch_for_its_gpu(tmp_path, library, gpu):
    is_shared = "/libfusestep.so" in Path("/proc/self/maps").read_text()
    assert import_beside(tmp_path, library) == ["first"] * (_native.gpu == gpu or is_shared)
