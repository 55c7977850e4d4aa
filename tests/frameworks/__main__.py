# SPDX-License-Identifier: Apache-2.0
"""Trains a small model with FuseStep's AdamW under each training stack, stops it, resumes it in new
processes, and compares the result with an unbroken run of torch.optim.AdamW."""

import argparse
import os
import subprocess
import sys
import tempfile
from importlib import import_module, metadata
from pathlib import Path

# Each has a module under_<name>, whose `train` returns the final weights.
STACKS = {
    "ddp": "torch",
    "fsdp2": "torch",
    "accelerate": "accelerate",
    "transformers": "transformers",
    "lightning": "lightning",
    "deepspeed": "deepspeed",
}
# The tolerance, as a share of the distance that the weights moved. Adam's division magnifies the
# rounding of small gradients, but a lost moment or step count gives a far larger error.
TOLERANCE = 1e-3


def as_a_rank(stack, folder, resumes):
    import torch
    from common import FIRST, LAST, Run, adamw, fused, new_model, weights_of

    module = import_module(f"under_{stack}")
    is_root = os.environ["RANK"] == "0"
    for variant in getattr(module, "VARIANTS", [""]):
        place = folder / f"run {variant}"
        if not resumes:
            peer = fused if variant in getattr(module, "WITHOUT_PEER", ()) else adamw
            expected = module.train(Run(peer, place / "reference", LAST, False, variant))
            module.train(Run(fused, place, FIRST, False, variant))
            if is_root:
                torch.save(expected, place / "expected.pt")
            continue
        found = module.train(Run(fused, place, LAST, True, variant))
        if is_root:
            expected = torch.load(place / "expected.pt")
            share = torch.dist(found, expected) / torch.dist(expected, weights_of(new_model()))
            with (folder / "result.txt").open("a") as file:
                print(f"{share.item():.1e} {variant}", file=file)


def check(stack):
    """Prints a line for each of its variants, and returns whether all agree."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    launcher += ["--local-addr=127.0.0.1"]
    # FSDP2's checkpoint is resumed on another number of ranks.
    phases = [(2, []), (3 if stack == "fsdp2" else 2, ["--resumes"])]
    with tempfile.TemporaryDirectory() as folder:
        for ranks, flags in phases:
            script = [str(Path(__file__)), stack, f"--rank-folder={folder}", *flags]
            command = [*launcher, f"--nproc-per-node={ranks}", *script]
            done = subprocess.run(command, env=environment, capture_output=True, text=True)
            if done.returncode != 0:
                print(f"{done.stdout}{done.stderr}{stack:14}FAILED")
                return False
        results = [
            line.partition(" ") for line in Path(folder, "result.txt").read_text().splitlines()
        ]
    version = f"{STACKS[stack]} {metadata.version(STACKS[stack])}"
    for share, _, variant in results:
        verdict = "agrees" if float(share) < TOLERANCE else "DIFFERS"
        print(f"{stack:14}{version:22}{variant:30}{verdict}: {share} of the way moved", flush=True)
    return all(float(share) < TOLERANCE for share, *_ in results)


def main():
    parser = argparse.ArgumentParser(prog="scripts/dev frameworks", description=__doc__)
    parser.add_argument("stacks", nargs="*", metavar="STACK", help=", ".join(STACKS))
    parser.add_argument("--rank-folder", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--resumes", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.stacks) - STACKS.keys():
        parser.error(f"there is no stack {unknown.pop()!r}, expected one of {', '.join(STACKS)}")
    if arguments.rank_folder:
        import torch.distributed as dist

        as_a_rank(*arguments.stacks, arguments.rank_folder, arguments.resumes)
        if dist.is_initialized():  # or its threads may abort the process at exit
            dist.barrier()
            dist.destroy_process_group()
        return 0
    outcomes = [check(stack) for stack in arguments.stacks or STACKS]
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
