# SPDX-License-Identifier: Apache-2.0
"""Drop-in replacements for the optimizers of PyTorch, Apex, DeepSpeed and Paddle."""

from ._adam import Adam, AdamW, FusedAdam
from ._checkpoints import export_weights, load, save
from ._lamb import DistributedFusedLamb
from ._multi_tensor import FusedAdamBuilder, FusedLionBuilder, multi_tensor_adam, multi_tensor_lion
from ._muon import FusedMuon
from ._optimizers import FusedLion, FusedSGD
from ._schedule_free import FusedScheduleFreeAdamW
from ._searching import FusedBroyden, FusedLBFGS
from ._soap import FusedSOAP

__all__ = [
    "Adam",
    "AdamW",
    "DistributedFusedLamb",
    "FusedAdam",
    "FusedAdamBuilder",
    "FusedBroyden",
    "FusedLBFGS",
    "FusedLion",
    "FusedLionBuilder",
    "FusedMuon",
    "FusedSGD",
    "FusedSOAP",
    "FusedScheduleFreeAdamW",
    "export_weights",
    "load",
    "multi_tensor_adam",
    "multi_tensor_lion",
    "save",
]

# Pickles name a class by its module, which must outlast any rearranging of the private ones.
for _name in __all__:
    if isinstance(_class := globals()[_name], type):
        _class.__module__ = __name__
