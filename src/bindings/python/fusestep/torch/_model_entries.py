# SPDX-License-Identifier: Apache-2.0
"""What a model has beside its trained parameters, as entries of a checkpoint."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .. import Error
from .._checkpoint import MODEL_PREFIX
from . import _tensors

# A checkpoint has no type for the others, such as bool and the 8-bit floats.
_STORED_AS_THEY_ARE = (
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.complex128, torch.complex64),
    *(torch.int64, torch.int32, torch.int16, torch.int8),
)
_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def untrained(model: nn.Module, trained: Iterable[Tensor]) -> dict[str, Tensor]:
    """Returns the model's buffers and untrained parameters, named without wrappers' prefixes."""
    while isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        model = model.module
    own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    seen = {id(param) for param in trained}
    found = {}
    for key, value in model.state_dict(keep_vars=True).items():
        if id(value) not in own:
            raise Error(
                f'the model\'s state_dict has "{key}", which is neither a parameter nor a buffer '
                "of it; pass such a model's tensors in arrays, and its other state in values"
            )
        if id(value) not in seen:
            found[MODEL_PREFIX + key.replace("_orig_mod.", "")] = value
        seen.add(id(value))
    return found


@contextmanager
def advising() -> Iterator[None]:
    """Surrounds a load, and says why a file may lack a part of the model."""
    try:
        yield
    except Error as error:
        if f'entry "{MODEL_PREFIX}' in str(error) and "has no array" in str(error):
            error.args = (
                f"{error}; it was saved without this model, or this parameter was trained then: "
                "give it to the optimizer, load, and freeze it afterwards",
            )
        raise


def as_array(array: Any) -> Any:
    """The memory of a tensor on this rank, in a type that checkpoints have."""
    if not isinstance(array, Tensor):
        return array
    tensor = _tensors.local(array).detach()
    for axis, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.shape[axis] > 1:  # expanded
            tensor = tensor.narrow(axis, 0, 1)
    if tensor.dtype in _STORED_AS_THEY_ARE:
        return tensor
    return tensor.view(_OF_SIZE[tensor.element_size()])
