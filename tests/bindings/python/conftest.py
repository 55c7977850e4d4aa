# SPDX-License-Identifier: Apache-2.0
"""These tests run on one process."""

from devices import (  # noqa: F401
    device,
    pytest_collection_modifyitems,
    pytest_configure,
    pytest_terminal_summary,
)
