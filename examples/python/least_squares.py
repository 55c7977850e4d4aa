# SPDX-License-Identifier: Apache-2.0
"""Solves a least-squares problem with NumPy and Adam."""

import numpy as np

import fusestep

x = np.random.default_rng(0).normal(size=(100, 10))
y = x @ np.full(10, 3.0)
w, dw = np.zeros(10), np.zeros(10)

weights = fusestep.Group("weights", fusestep.Adam(lr=0.1)).add("w", w, dw)
optimizer = fusestep.Optimizer([weights], clip_norm=100.0)
for _ in range(300):
    dw[:] = 2 * x.T @ (x @ w - y) / len(x)
    optimizer.step()

print(f"w = {w.mean():.3f}")  # w = 3.000
