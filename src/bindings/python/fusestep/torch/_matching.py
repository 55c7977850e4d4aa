# SPDX-License-Identifier: Apache-2.0
"""Finds each parameter among the tensors of a checkpoint."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from ._model_entries import plain_name


class Names(NamedTuple):
    """Those of one parameter."""

    tensor: str
    """The one that it has in the library and in files."""
    given: str | None
    """The one that it has in the model, or that the optimizer was given."""


def _keys(names: Sequence[str]) -> list[str]:
    """The names without the prefixes of wrappers."""
    keys = list(map(plain_name, names))
    while keys and all(key.startswith("module.") for key in keys):
        keys = [key.removeprefix("module.") for key in keys]
    return keys


def names_in_file(
    own: Sequence[Names], saved: Sequence[Names], tensors: Collection[str]
) -> list[str]:
    """Returns the name under which to load each parameter. `saved` lists the parameters of the
    optimizer that wrote the file, if the file says so."""
    if not saved:
        has_positions = all(name.removeprefix("param").isdigit() for name in tensors)
        saved = [Names(name, None if has_positions else name) for name in tensors]
        if has_positions:
            last = max((int(name.removeprefix("param")) for name in tensors), default=-1)
            saved = [Names(f"param{k}", None) for k in range(last + 1)]
    ours = [each.given for each in own if each.given is not None]
    theirs = {each.given: each.tensor for each in saved if each.given is not None}
    by_name = dict(zip(_keys(list(theirs)), theirs.values(), strict=True))
    keys = dict(zip(ours, _keys(ours), strict=True))
    in_model = set(theirs.values()) if ours else set()
    found = []
    for place, each in enumerate(own):
        if theirs and each.given is not None:
            found.append(theirs.get(each.given) or by_name.get(keys[each.given]))
        else:
            # A position counts only for a tensor that the file does not know by a name of its own.
            other = saved[place] if place < len(saved) else None
            is_free = (
                other is not None and other.tensor != other.given and other.tensor not in in_model
            )
            found.append(other.tensor if other and is_free and each.tensor != each.given else None)
    taken = {*tensors, *found}
    return [
        name or (each.tensor if each.tensor not in taken else f"{each.given or each.tensor} (new)")
        for name, each in zip(found, own, strict=True)
    ]
