# SPDX-License-Identifier: Apache-2.0
"""Makes a Python that a test starts run on the kit's libraries too."""

import sys
from pathlib import Path

sys.executable = str(Path(__file__).parents[1] / "bin" / "python")
