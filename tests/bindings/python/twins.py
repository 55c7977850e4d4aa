# SPDX-License-Identifier: Apache-2.0
"""Two copies of a model's parameters, fed the same gradients, and the rules that PyTorch lacks."""

import torch
from torch.nn import Parameter
from torch.testing import assert_close

SHAPES = [(), (0,), (7,), (33, 5), (2, 3, 4, 5), (5000,)]


def parameters(dtype=torch.float32, shapes=SHAPES):
    source = torch.Generator().manual_seed(0)
    return [Parameter(torch.randn(shape, generator=source).to(dtype)) for shape in shapes]


def ones(shape, dtype=torch.float32, value=1):
    """A parameter whose gradient is 1."""
    param = Parameter(torch.ones(shape, dtype=dtype) * value)
    param.grad = torch.ones_like(param)
    return param


def holds(tensor, value, tolerance=1e-5):
    expected = torch.full_like(tensor, value, dtype=torch.float64)
    return torch.allclose(tensor.detach().double(), expected, rtol=tolerance, atol=0)


def give_gradients(step, *models, absent=(), scale=1.0):
    """Gives all models the same newly allocated gradients, exact in every 16-bit type."""
    source = torch.Generator().manual_seed(1 + step)
    for index, twins in enumerate(zip(*models, strict=True)):
        gradient = torch.randint(-100, 100, twins[0].shape, generator=source) * scale / 64
        for param in twins:
            param.grad = None if index in absent else gradient.to(param.dtype, copy=True)


def assert_same(ours, theirs, tolerance=2e-6):
    for a, b in zip(ours, theirs, strict=True):
        assert_close(a.detach(), b.detach().to(a.dtype), rtol=tolerance, atol=tolerance)


def assert_same_state(ours, theirs, **options):
    """PyTorch keeps `step` on the CPU, and FuseStep beside the parameter."""
    assert_close(ours, theirs, check_device=False, **options)


def train(optimizers, models, steps, tolerance=2e-6):
    """Steps all, and compares the first model with the others after each step."""
    for step in steps:
        give_gradients(step, *models)
        for optimizer in optimizers:
            optimizer.step()
        for other in models[1:]:
            assert_same(models[0], other, tolerance)


class Lion(torch.optim.Optimizer):
    """Chen et al., arXiv 2302.06675, algorithm 2."""

    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), weight_decay=0.0):
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for p in group["params"]:
                m = self.state[p].get("m", 0)
                direction = torch.sign(beta1 * m + (1 - beta1) * p.grad)
                p -= group["lr"] * (direction + group["weight_decay"] * p)
                self.state[p]["m"] = beta2 * m + (1 - beta2) * p.grad


class Lamb(torch.optim.Optimizer):
    """You et al., arXiv 1904.00962, algorithm 2, with Paddle's defaults."""

    def __init__(self, params, lr=1e-3, weight_decay=0.01):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                t, m, v = self.state[p].get("last", (0, 0, 0))
                t, m, v = t + 1, 0.9 * m + 0.1 * p.grad, 0.999 * v + 0.001 * p.grad**2
                self.state[p]["last"] = t, m, v
                u = m / (1 - 0.9**t) / ((v / (1 - 0.999**t)).sqrt() + 1e-6)
                u = u + group["weight_decay"] * p
                ratio = p.norm() / u.norm() if p.norm() > 0 and u.norm() > 0 else 1
                p -= group["lr"] * ratio * u


class ScheduleFree(torch.optim.Optimizer):
    """Defazio et al., arXiv 2405.15682, algorithm 1, with a constant rate."""

    def __init__(self, params, lr, weight_decay):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                t, x, z, v = self.state[p].get("last", (0, p, p, 0))
                t, v = t + 1, 0.999 * v + 0.001 * p.grad**2
                u = p.grad / ((v / (1 - 0.999**t)).sqrt() + 1e-8) + group["weight_decay"] * p
                z = z - group["lr"] * u
                x = x.lerp(z, 1 / t)
                self.state[p]["last"] = t, x, z, v
                p.copy_(z.lerp(x, 0.9))


def signed_values(stored, param):
    """A first moment or a master from its stored form, as docs/pytorch-state.md describes that."""
    if stored.dtype == torch.int16:
        return ((param.detach().view(torch.int16).int() << 16) + stored).view(torch.float32)
    if stored.dtype != torch.uint8:
        return stored
    codes, bases = stored.long().split([len(stored) // 17 * 16, len(stored) // 17])
    exponents = bases.repeat_interleave(16) + (codes >> 3 & 15) - 127
    sizes = (1 + (codes & 7) / 8) * 2.0**exponents * (codes & 127 > 0)
    return (sizes * (1 - 2 * (codes >> 7)))[: param.numel()]
