# SPDX-License-Identifier: Apache-2.0
"""Part 2 of docs/tutorial-pytorch.md: FuseStep clips and updates."""

from curve import loss_of, make_model, print_loss

from fusestep.torch import AdamW

model = make_model()
optimizer = AdamW(model.parameters(), lr=0.02, weight_decay=0.01, max_grad_norm=1.0)

for step in range(1, 41):
    optimizer.zero_grad()
    loss_of(model).backward()
    optimizer.step()
    print_loss(step, model)
