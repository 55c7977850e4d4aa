# SPDX-License-Identifier: Apache-2.0
"""Times PyTorch's fused AdamW against a copy of as many bytes, as fusestep-bench times ours.

It needs only PyTorch. If FuseStep's package is there too, the two are also timed in turn.
"""

import argparse
from importlib import import_module, util

import torch
from models import DECAY, GPT2_SMALL, LR, parameters
from race import Contender, Race

BYTES_A_WEIGHT = 28


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="timings of each contender")
    parser.add_argument("--shrink", type=int, default=1, help="make each tensor so much smaller")
    parser.add_argument("--device", help="insist on cuda, xpu or cpu")
    arguments = parser.parse_args()

    gpus = (kind for kind in ("cuda", "xpu") if torch.get_device_module(kind).is_available())
    device = arguments.device or next(gpus, "cpu")
    name = "the CPU" if device == "cpu" else torch.get_device_module(device).get_device_name()
    print(f"PyTorch {torch.__version__} on {name}")

    sizes = [-(-size // arguments.shrink) for size in GPT2_SMALL]
    params = parameters(sizes, device)
    fused = torch.optim.AdamW(params, lr=LR, weight_decay=DECAY, fused=True)
    theirs = Contender("PyTorch fused", fused.step, lambda: params)
    source = torch.rand(sum(sizes) * BYTES_A_WEIGHT // 8, device=device)
    target = source.clone()
    race = Race.on(device, arguments.rounds)
    fused.step()
    (row,) = race.compare(
        "PyTorch's fused AdamW, fp32",
        [theirs, Contender("a copy", lambda: target.copy_(source), list)],
    )
    row.peer += f" at {2 * source.nbytes / row.peer_seconds / 1e9:.0f} GB/s"
    print(row, flush=True)

    if util.find_spec("fusestep") is None:
        print("FuseStep's Python package is not installed; compare the two shares of a copy.")
        return
    own, params = parameters(sizes, device), parameters(sizes, device)
    fused = torch.optim.AdamW(params, lr=LR, weight_decay=DECAY, fused=True)
    ours = import_module("fusestep.torch").FusedAdam(own, lr=LR, weight_decay=DECAY)
    field = [
        Contender("FuseStep", ours.step, lambda: own),
        Contender(theirs.name, fused.step, lambda: params),
    ]
    print(*race.run("FuseStep's FusedAdam", field))


if __name__ == "__main__":
    main()
