# SPDX-License-Identifier: Apache-2.0
"""These tests run on two ranks."""

import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import torch.distributed as dist
from mpi4py import MPI

sys.path.append(str(Path(__file__).parents[1] / "python"))  # for devices and twins

from devices import (  # noqa: F401
    DEVICE,
    choose_gpu,
    device,
    process_group,
    pytest_collection_modifyitems,
    pytest_configure,
    pytest_terminal_summary,
)

WORLD = MPI.COMM_WORLD
RANK, RANKS = WORLD.rank, WORLD.size
choose_gpu(RANK)


@pytest.fixture(scope="module")
def folder(request):
    path = Path(WORLD.bcast(tempfile.mkdtemp() if RANK == 0 else None))
    yield path
    if not request.session.testsfailed:  # or the other rank may never come
        WORLD.barrier()
    if RANK == 0:
        shutil.rmtree(path)


@pytest.fixture(scope="module")
def mesh(folder):
    with process_group(folder, RANK, RANKS):
        yield dist.device_mesh.init_device_mesh(DEVICE, (RANKS,))
