# SPDX-License-Identifier: Apache-2.0
"""Compares set-up, step, save and memory at the usual size and at ten times that size.

Needs about 20 GB of memory and as much disk. Each case runs in a process of its own.
"""

import argparse
import mmap
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch

import fusestep


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def measure(count: int, size: int, folder: Path | None) -> dict[str, float]:
    """Clipped AdamW on bf16 weights with remainders."""
    weights, gradients = (torch.full((count, size), 0.01, dtype=torch.bfloat16) for _ in "wg")
    group = fusestep.Group("all", fusestep.Adam(), master="remainder")
    for index in range(count):
        group.add(str(index), weights[index], gradients[index])
    optimizer = fusestep.Optimizer([], clip_norm=1.0)
    before = peak_megabytes()
    figures = {"set-up, s": seconds_of(lambda: optimizer.add_group(group))}
    figures["step, s"] = statistics.median(seconds_of(optimizer.step) for _ in range(7))
    figures["memory, MB"] = peak_megabytes() - before
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        path = Path(scratch, "run.h5")
        figures["save, s"] = seconds_of(lambda: fusestep.save(optimizer, path))
        figures["load, s"] = seconds_of(lambda: fusestep.load(optimizer, path))
    figures["with those, MB"] = peak_megabytes() - before
    return figures


def measure_machine(count: int, size: int, folder: Path | None) -> dict[str, float]:
    """A baseline on the same bytes without FuseStep, as memory and disks may not scale either."""
    weights = count * size
    callers = torch.ones(4 * weights, dtype=torch.uint8)
    state = mmap.mmap(-1, 10 * weights, mmap.MAP_PRIVATE)
    state.madvise(mmap.MADV_HUGEPAGE)
    touch = torch.frombuffer(state, dtype=torch.uint8).zero_
    figures = {"bare touch, s": seconds_of(touch)}
    parts = memoryview(state), callers.numpy().data
    with tempfile.TemporaryFile(dir=folder) as file:

        def write() -> None:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())

        figures["bare write, s"] = seconds_of(write)
        file.seek(0)
        figures["bare read, s"] = seconds_of(lambda: list(map(file.readinto, parts)))
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="for the files; the temporary one by default")
    folder = parser.parse_args().folder
    for count, size in (148, 840_000), (10_000, 256):
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            cases = [count, 10 * count], [size] * 2, [folder] * 2
            usual, tenfold = pool.map(measure, *cases)
            bare_usual, bare_tenfold = pool.map(measure_machine, *cases)
        usual, tenfold = usual | bare_usual, tenfold | bare_tenfold
        print(f"{count:,} and {10 * count:,} tensors of {size:,} weights")
        for name, figure in usual.items():
            print(f"  {name:15}{figure:11.4f}{tenfold[name]:11.4f}{tenfold[name] / figure:7.1f}x")


if __name__ == "__main__":
    main()
