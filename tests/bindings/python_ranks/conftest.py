# SPDX-License-Identifier: Apache-2.0
"""These tests run on two ranks."""

import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import torch.distributed as dist
from mpi4py import MPI

sys.path.append(str(Path(__file__).parents[1] / "python"))  # for twins

WORLD = MPI.COMM_WORLD
RANK, RANKS = WORLD.rank, WORLD.size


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
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        store = f"file://{folder}/store"
        dist.init_process_group("gloo", init_method=store, rank=RANK, world_size=RANKS)
        yield dist.device_mesh.init_device_mesh("cpu", (RANKS,))
        dist.destroy_process_group()
