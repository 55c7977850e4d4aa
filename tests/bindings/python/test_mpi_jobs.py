# SPDX-License-Identifier: Apache-2.0
"""How a job ends that MPI's launcher has started with plain `python`."""

import os
import shlex
import subprocess
import sys

import pytest

SCRIPT = """
import code
import numpy as np
from mpi4py import MPI
import fusestep

def fail():
    if MPI.COMM_WORLD.rank == 1:
        raise OSError("the batch is missing")

{before}
w, dw = np.ones(100, np.float32), np.ones(100, np.float32)
group = fusestep.Group("g", fusestep.Sgd(lr=0.5)).add("w", w, dw)
optimizer = fusestep.Optimizer([group], sharding=fusestep.Sharding(MPI.COMM_WORLD))
optimizer.step()
{between}
optimizer.step()
assert not w.any()
"""


def launch(folder, script=("train.py",), before="", between=""):
    if "FUSESTEP_MPIEXEC" not in os.environ:
        pytest.skip("needs MPI's launcher in FUSESTEP_MPIEXEC, as in 'mpiexec -n'")
    (folder / "train.py").write_text(SCRIPT.format(before=before, between=between))
    command = [*shlex.split(os.environ["FUSESTEP_MPIEXEC"]), "2", sys.executable, *script]
    # This process may have started MPI, whose own variables are not in os.environ.
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=200
    )


@pytest.mark.parametrize(
    "way", [{"between": "fail()"}, {"before": "fail()", "script": ["-m", "train"]}]
)
def test_an_uncaught_error_on_one_rank_ends_the_job(tmp_path, way):
    job = launch(tmp_path, **way)
    assert job.returncode == 1
    assert "OSError: the batch is missing" in job.stderr


def test_a_rank_that_exits_early_ends_the_job(tmp_path):
    job = launch(tmp_path, between="if MPI.COMM_WORLD.rank == 1: raise SystemExit")
    assert job.returncode == 1
    assert "rank 1 has left" in job.stderr


def test_an_unknown_keyword_on_one_rank_is_raised_on_all(tmp_path):
    before = """
try:
    keywords = {"unknown": 1} if MPI.COMM_WORLD.rank == 1 else {}
    fusestep.Optimizer([], sharding=fusestep.Sharding(MPI.COMM_WORLD), **keywords)
except Exception as error:
    print(error, flush=True)
"""
    job = launch(tmp_path, before=before)
    assert (job.returncode, job.stdout.count("'unknown'")) == (0, 2), job.stderr


def test_an_error_that_a_tool_has_caught_and_recorded_does_not(tmp_path):
    job = launch(tmp_path, between='code.InteractiveInterpreter(globals()).runsource("fail()")')
    assert "OSError: the batch is missing" in job.stderr
    assert job.returncode == 0, job.stderr
