# SPDX-License-Identifier: Apache-2.0
"""Lets PyTorch load its GPU libraries before our extension loads the system's.

PyTorch brings its own runtime, and its own NCCL or RCCL. Loaded first, these serve both. Otherwise
PyTorch gets the system's NCCL, which may be too old for it. Two HIP runtimes may even stand side by
side, and neither knows the other's memory or streams.
"""

import mmap
import re
from contextlib import suppress
from importlib import import_module, util
from pathlib import Path

_SHARED_WITH = {
    "libtorch_cuda.so": b"cudart|cublas|nccl",
    "libtorch_hip.so": b"amdhip64|rocblas|rccl",
}


def _libraries_of_torch() -> list[bytes]:
    try:
        spec = util.find_spec("torch")
    except ValueError:  # somebody has put a stand-in into sys.modules
        return []
    folders = spec.submodule_search_locations if spec else None
    return [
        names
        for library, names in _SHARED_WITH.items()
        if any(Path(folder, "lib", library).exists() for folder in folders or ())
    ]


def _extension_may_load(libraries: list[bytes]) -> bool:
    """Searches the extension's file for their names, since asking it would load them."""
    spec = util.find_spec("._native", __package__)
    if spec is None or spec.origin is None:
        return False
    names = b"|".join([*libraries, b"fusestep"])  # a shared libfusestep may need any of them
    with (
        Path(spec.origin).open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents,
    ):
        return re.search(rb"lib(%b)\.so" % names, contents) is not None


if (_libraries := _libraries_of_torch()) and _extension_may_load(_libraries):
    with suppress(ImportError, OSError):  # a program on arrays can do without a broken PyTorch
        import_module("torch")
