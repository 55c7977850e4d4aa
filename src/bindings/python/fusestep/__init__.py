# SPDX-License-Identifier: Apache-2.0
"""Fused optimizers for NumPy arrays and other DLPack tensors. `fusestep.torch` has PyTorch's."""

from . import _rocm  # noqa: F401  # before the extension is loaded

# isort: split
from . import _native
from ._checkpoint import Folder, LoadResult, SaveResult, load, save
from ._native import Error
from ._optimizer import Binding, Optimizer, Report, TrustRatio
from ._settings import (
    Accumulation,
    Adam,
    Group,
    Lamb,
    Lion,
    LossScaling,
    Muon,
    Piece,
    Rule,
    Schedule,
    Sgd,
    Sharding,
)

__version__ = _native.version

__all__ = [
    "Accumulation",
    "Adam",
    "Binding",
    "Error",
    "Folder",
    "Group",
    "Lamb",
    "Lion",
    "LoadResult",
    "LossScaling",
    "Muon",
    "Optimizer",
    "Piece",
    "Report",
    "Rule",
    "SaveResult",
    "Schedule",
    "Sgd",
    "Sharding",
    "TrustRatio",
    "load",
    "save",
]

# Pickles name a class by its module, which must outlast any rearranging of the private ones.
for _name in __all__:
    globals()[_name].__module__ = __name__
