# SPDX-License-Identifier: Apache-2.0
"""Part 1 of docs/tutorial-pytorch.md: PyTorch's own optimizer."""

import torch
from curve import loss_of, make_model, print_loss

model = make_model()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, weight_decay=0.01)

for step in range(1, 41):
    optimizer.zero_grad()
    loss_of(model).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    print_loss(step, model)
