# SPDX-License-Identifier: Apache-2.0
"""The few tests that need more of the checkout than this folder."""

from pathlib import Path

import pytest

CHECKOUT = (Path(__file__).parent / "../../..").resolve()
needs_checkout = pytest.mark.skipif(
    not (CHECKOUT / "examples" / "python").is_dir(), reason="this folder is a copy"
)
