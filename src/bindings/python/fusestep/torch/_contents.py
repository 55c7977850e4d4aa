# SPDX-License-Identifier: Apache-2.0
"""Records the objects in dictionaries and lists, for `_native.contents_are`."""

from collections.abc import Container, Iterable


def contents_of(containers: Iterable[object], varying: Container[str] = ()) -> list[object]:
    """Lists the containers' keys and items, leaving out the values under the `varying` keys. A
    container that is neither a dictionary nor a list will never match."""
    items: list[object] = []
    for container in containers:
        if isinstance(container, dict):
            for key, value in dict.items(container):
                items += key, ... if isinstance(key, str) and key in varying else value
        elif isinstance(container, list):
            items += container
        items.append(None)
    return items
