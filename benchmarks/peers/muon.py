# SPDX-License-Identifier: Apache-2.0
"""Muon on the matrices of GPT-2 small's blocks: its speed, and its distance from fp64."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from models import DECAY, GPT2_MATRICES, LR
from race import Contender, Race, Row
from torch import Tensor
from torch.nn import Parameter

from fusestep import Muon, build_info
from fusestep.torch import FusedMuon


def orthogonalised(matrix: Tensor) -> Tensor:
    """The usual five iterations, in the matrix's own type."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if is_tall else matrix
    x = x / x.norm().clamp(min=Muon.eps)
    for _ in range(Muon.ns_steps):
        gram = x @ x.T
        polynomial = torch.addmm(gram, gram, gram, beta=Muon.ns_b, alpha=Muon.ns_c)
        x = torch.addmm(x, polynomial, x, beta=Muon.ns_a)
    return x.T if is_tall else x


def with_matmul(params: Sequence[Parameter]) -> Contender:
    momenta = [torch.zeros_like(param) for param in params]

    @torch.no_grad()
    def step() -> None:
        for param, momentum in zip(params, momenta, strict=True):
            assert param.grad is not None
            momentum.lerp_(param.grad, 1 - Muon.momentum)
            update = orthogonalised(param.grad.lerp(momentum, Muon.momentum))
            rate = LR * max(1, param.shape[0] / param.shape[1]) ** 0.5
            param.mul_(1 - LR * DECAY).sub_(update, alpha=rate)

    return Contender("fp32 torch.matmul", step, lambda: params)


def matrices(
    shapes: Sequence[tuple[int, int]], device: str, dtype: torch.dtype = torch.float32
) -> list[Parameter]:
    """Zeros, with gradients whose singular values fall as 1/k, roughly as real ones do."""
    generator = torch.Generator().manual_seed(1)
    gradients = {}
    for rows, columns in dict.fromkeys(shapes):
        rank = min(rows, columns)
        left, right = (torch.randn(n, rank, generator=generator) for n in (rows, columns))
        gradients[rows, columns] = (left / torch.arange(1, rank + 1)) @ right.T
    params = [Parameter(torch.zeros(shape, device=device, dtype=dtype)) for shape in shapes]
    for param, shape in zip(params, shapes, strict=True):
        param.grad = gradients[shape].to(device, dtype, copy=True)
    return params


def of_class(kind: Callable[..., Any], name: str, params: Sequence[Parameter]) -> Contender:
    return Contender(name, kind(params, lr=LR, weight_decay=DECAY).step, lambda: params)


def print_distances(field: Sequence[Contender], exact: Contender) -> None:
    exact.step()
    for contender in field:
        contender.step()
        pairs = zip(contender.weights(), exact.weights(), strict=True)
        distance = max((torch.dist(a.double(), b) / b.norm()).item() for a, b in pairs)
        print(f"  {contender.name}: a step is at most {distance:.1e} of its length from fp64's")


def rows(device: str, race: Race) -> list[Row]:
    """Without bf16 instructions PyTorch's own Muon is very slow, and is left out."""
    make = partial(matrices, device=device)
    optimizers: Any = torch.optim  # the PyTorch that the types are checked with has no Muon
    ours = partial(of_class, FusedMuon, "FuseStep")
    in_full = partial(of_class, partial(FusedMuon, products="full"), "FuseStep in fp32")
    theirs = partial(of_class, optimizers.Muon, "torch.optim.Muon")
    has_bf16 = device != "cpu" or "oneDNN: yes\n" in build_info()
    block, squares = GPT2_MATRICES[:4], GPT2_MATRICES[1::4]
    kinds: list[Callable[[Sequence[Parameter]], Contender]] = [
        in_full,
        with_matmul,
        *[ours, theirs] * has_bf16,
    ]
    print_distances(
        [kind(make(block)) for kind in kinds], with_matmul(make(block, dtype=torch.float64))
    )
    found = race.run("Muon in fp32, 48 matrices", [kind(make(GPT2_MATRICES)) for kind in kinds[:2]])
    if has_bf16:
        for work, shapes in ("48 matrices", GPT2_MATRICES), ("12 of 768 x 768", squares):
            found += race.compare(f"Muon, {work}", [ours(make(shapes)), theirs(make(shapes))])
    return found
