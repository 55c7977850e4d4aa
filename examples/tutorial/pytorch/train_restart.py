# SPDX-License-Identifier: Apache-2.0
"""Part 4 of docs/tutorial-pytorch.md: training resumes from a checkpoint on any number of ranks."""

import sys

from curve import loss_of, make_model, print_loss
from mpi4py import MPI

import fusestep
from fusestep.torch import AdamW

last_step = int(sys.argv[1]) if len(sys.argv) > 1 else 40
comm = MPI.COMM_WORLD
model = make_model()
optimizer = AdamW(model.parameters(), lr=0.02, weight_decay=0.01, max_grad_norm=1.0, comm=comm)

folder = fusestep.Folder("train-checkpoints", keep=2)
saved = optimizer.load(folder, model=model)

for step in range(int(saved.values.get("step", 0)) + 1, last_step + 1):
    optimizer.zero_grad()
    loss_of(model, comm.rank, comm.size).backward()
    optimizer.step()
    if comm.rank == 0:
        print_loss(step, model)
    if step % 10 == 0:
        optimizer.save(folder, model=model, values={"step": step})
