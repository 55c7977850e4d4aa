# SPDX-License-Identifier: Apache-2.0
"""Lets PyTorch load its HIP runtime before our extension loads the system's.

PyTorch for ROCm brings a runtime of its own. Loaded first, that one serves both. Loaded second, it
stands beside the system's, and neither knows the other's memory or streams.
"""

from importlib import import_module, util
from pathlib import Path


def _has_torch_for_rocm() -> bool:
    try:
        spec = util.find_spec("torch")
    except ValueError:  # somebody has put a stand-in into sys.modules
        return False
    folders = spec.submodule_search_locations if spec else None
    return any(Path(folder, "lib", "libtorch_hip.so").exists() for folder in folders or ())


if _has_torch_for_rocm():
    import_module("torch")
