# SPDX-License-Identifier: Apache-2.0
"""What a model has beside its trained parameters, as entries of a checkpoint."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from .. import Error
from .._checkpoint import MODEL_PREFIX
from . import _tensors, _values

# A checkpoint has no type for the others, such as bool and the 8-bit floats.
_STORED_AS_THEY_ARE = (
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.complex128, torch.complex64),
    *(torch.int64, torch.int32, torch.int16, torch.int8),
)
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module)\.")


def unwrapped(model: nn.Module) -> nn.Module:
    while True:
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif isinstance(inner := getattr(model, "_orig_mod", None), nn.Module):
            model = inner
        else:
            return model


def plain_name(name: str) -> str:
    """Drops what `torch.compile` and activation checkpointing add to a name."""
    return _WRAPPERS.sub("", name)


def names_in(model: nn.Module) -> dict[Tensor, str]:
    return {param: plain_name(name) for name, param in unwrapped(model).named_parameters()}


def untrained(model: nn.Module, trained: Iterable[Tensor]) -> dict[str, Tensor]:
    """Returns the model's buffers and untrained parameters."""
    own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    seen = {id(param) for param in trained}
    found = {}
    for key, value in unwrapped(model).state_dict(keep_vars=True).items():
        if id(value) in own and id(value) not in seen:
            found[MODEL_PREFIX + plain_name(key)] = value
        seen.add(id(value))
    return found


def other_state(model: nn.Module) -> dict[str, Any]:
    """Returns what its `state_dict` holds beside parameters and buffers."""
    own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    saved = unwrapped(model).state_dict(keep_vars=True)
    found = {key: value for key, value in saved.items() if id(value) not in own}
    for key, value in found.items():
        if torch.is_tensor(value) and not key.endswith("_extra_state"):
            raise Error(
                f'the model\'s state_dict has the tensor "{key}", which is neither a parameter nor '
                "a buffer of it; pass such a model's tensors in arrays"
            )
    # This records how the model was made, may name functions, and is not needed to resume.
    metadata = found.pop("_metadata", None)
    with suppress(Error):
        _values.encoded("", metadata)
        found |= {} if metadata is None else {"_metadata": metadata}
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
    return tensor.view(_tensors.WORDS[tensor.element_size()])
