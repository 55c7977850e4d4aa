# SPDX-License-Identifier: Apache-2.0
"""Fused optimizers for NumPy arrays and other DLPack tensors. `fusestep.torch` has PyTorch's."""

from . import _gpu_libraries  # noqa: F401  # before the extension is loaded

# isort: split
from . import _native, _rules
from ._checkpoint import BackgroundSaver, Folder, LoadResult, SaveResult, export_weights, load, save
from ._native import Error
from ._optimizer import Binding, Optimizer, Report, Snapshot, TensorNorms, TrustRatio
from ._rules import *  # noqa: F403  # so that a new rule needs no line here
from ._settings import (
    Accumulation,
    Average,
    Group,
    LossScaling,
    Piece,
    Rule,
    Schedule,
    Sharding,
)

__version__ = _native.version


def build_info() -> str:
    """Returns several lines for a bug report: the version, commit, backend and optional parts."""
    return _native.build_info()


__all__ = [
    "Accumulation",
    "Average",
    "BackgroundSaver",
    "Binding",
    "Error",
    "Folder",
    "Group",
    "LoadResult",
    "LossScaling",
    "Optimizer",
    "Piece",
    "Report",
    "Rule",
    "SaveResult",
    "Schedule",
    "Sharding",
    "Snapshot",
    "TensorNorms",
    "TrustRatio",
    "build_info",
    "export_weights",
    "load",
    "save",
]
__all__ += _rules.__all__

# Pickles name a class by its module, which must outlast any rearranging of the private ones.
for _name in __all__:
    globals()[_name].__module__ = __name__
