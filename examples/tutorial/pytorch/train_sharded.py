# SPDX-License-Identifier: Apache-2.0
"""Part 3 of docs/tutorial-pytorch.md: several ranks share the samples and the optimizer's state."""

from curve import loss_of, make_model, print_loss
from mpi4py import MPI

from fusestep.torch import AdamW

comm = MPI.COMM_WORLD
model = make_model()
optimizer = AdamW(model.parameters(), lr=0.02, weight_decay=0.01, max_grad_norm=1.0, comm=comm)

for step in range(1, 41):
    optimizer.zero_grad()
    loss_of(model, comm.rank, comm.size).backward()
    optimizer.step()
    if comm.rank == 0:
        print_loss(step, model)
