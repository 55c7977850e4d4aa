# SPDX-License-Identifier: Apache-2.0
"""SOAP on square matrices, beside three packages. A timing covers one renewal of the bases."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import heavyball
import pytorch_optimizer
import torch
from emerging_optimizers.soap.soap import SOAP
from race import Contender, Race, Row
from torch.nn import Parameter

from fusestep.torch import FusedSOAP

INTERVAL = 10
COUNTS = {64: 32, 256: 8, 768: 4}
"""The number of matrices of each side."""


def contender(name: str, kind: Callable[..., Any], side: int, device: str) -> Contender:
    generator = torch.Generator().manual_seed(1)
    params = [Parameter(torch.zeros(side, side, device=device)) for _ in range(COUNTS[side])]
    gradients = [torch.randn(side, side, generator=generator).to(device) for _ in params]
    optimizer = kind(params, lr=1e-3, betas=(0.95, 0.95), weight_decay=0.0)

    def step() -> None:
        for param, gradient in zip(params, gradients, strict=True):  # heavyball drops them
            param.grad = gradient
        optimizer.step()

    for _ in range(2 * INTERVAL + 1):  # heavyball compiles
        step()
    return Contender(name, step, lambda: params)


def rows(device: str, race: Race) -> Iterator[Row]:
    """emerging-optimizers has no interval, so it meets a FusedSOAP that has none either."""
    for side in COUNTS:
        make = partial(contender, side=side, device=device)
        kinds = {
            "FuseStep": FusedSOAP,
            "heavyball": heavyball.SOAP,
            "pytorch-optimizer": pytorch_optimizer.SOAP,
        }
        field = [
            make(name, partial(kind, precondition_frequency=INTERVAL))
            for name, kind in kinds.items()
        ]
        yield from race.compare(f"SOAP, side {side}", field, INTERVAL)
        ours = make("FuseStep", partial(FusedSOAP, precondition_frequency=1))
        field = [ours, make("emerging-optimizers", SOAP)]
        yield from race.compare(f"SOAP, side {side}, bases each step", field, 2)
