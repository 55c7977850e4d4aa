# SPDX-License-Identifier: Apache-2.0
"""Plain Python values, such as a scheduler's `state_dict`, as the strings of a checkpoint."""

import base64
import io
import pickle
from typing import Any

import torch
from torch.utils._pytree import tree_map

from .. import Error
from .._checkpoint import Value

_TAG = "torch.save;base64,"


def _without_numpy(value: Any) -> Any:
    is_numpy_scalar = (
        type(value).__module__ == "numpy"
        and not isinstance(value, type)
        and getattr(value, "shape", None) == ()
    )
    return value.item() if is_numpy_scalar else value


def encoded(name: str, value: Any) -> Value:
    """Numbers and strings stay as they are, so that any reader of HDF5 sees them."""
    value = _without_numpy(value.item() if torch.is_tensor(value) and value.numel() == 1 else value)
    is_text = isinstance(value, str) and not value.startswith(_TAG)
    if is_text or isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**63):
        return value  # type: ignore[no-any-return]
    try:
        torch.save(tree_map(_without_numpy, value), stream := io.BytesIO())
        text = _TAG + base64.b64encode(stream.getvalue()).decode()
        decoded(text)
    except (AttributeError, TypeError, pickle.PickleError) as error:
        raise Error(
            f'entry "{name}" is a {type(value).__name__} that torch.load could not read safely, '
            "expected numbers, strings, bytes, None, tensors, or lists, tuples and dictionaries of "
            "those; give a NumPy array in arrays"
        ) from error
    return text


def decoded(value: Value) -> Any:
    if not (isinstance(value, str) and value.startswith(_TAG)):
        return value
    stream = io.BytesIO(base64.b64decode(value.removeprefix(_TAG)))
    return torch.load(stream, "cpu", weights_only=True)
