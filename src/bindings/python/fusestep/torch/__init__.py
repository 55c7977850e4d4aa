# SPDX-License-Identifier: Apache-2.0
"""Drop-in `torch.optim.Optimizer`s for those of Apex, DeepSpeed and Paddle."""

from ._multi_tensor import FusedAdamBuilder, multi_tensor_adam, multi_tensor_lion
from ._optimizers import DistributedFusedLamb, FusedAdam, FusedLion

__all__ = [
    "DistributedFusedLamb",
    "FusedAdam",
    "FusedAdamBuilder",
    "FusedLion",
    "multi_tensor_adam",
    "multi_tensor_lion",
]

# Pickles name a class by its module, which must outlast any rearranging of the private ones.
for _class in DistributedFusedLamb, FusedAdam, FusedLion:
    _class.__module__ = __name__
