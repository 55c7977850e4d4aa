# SPDX-License-Identifier: Apache-2.0
"""Times contenders in turn, checks that they agree, and keeps the table."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

_STEPS_ON_GPU = 25
_WARM_UP_SECONDS = 2


@dataclass
class Contender:
    name: str
    step: Callable[[], object]
    weights: Callable[[], Sequence[torch.Tensor]]
    """Returns the weights in full precision."""


@dataclass
class Row:
    work: str
    peer: str
    seconds: float
    peer_seconds: float
    speedup: list[float]
    """The lower quartile, median and upper quartile of the ratios within a round."""

    def __str__(self) -> str:
        unit, scale = ("us", 1e6) if self.seconds < 2e-3 else ("ms", 1e3)
        low, median, high = self.speedup
        return (
            f"{self.work:32}{self.seconds * scale:7.1f} {unit}  {self.peer:26}"
            f"{self.peer_seconds * scale:7.1f} {unit}  {median:.2f} ({low:.2f} to {high:.2f})"
        )


def row_of(work: str, peer: str, own_times: Sequence[float], times: Sequence[float]) -> Row:
    ratios = [theirs / own for theirs, own in zip(times, own_times, strict=True)]
    medians = statistics.median(own_times), statistics.median(times)
    return Row(work, peer, *medians, statistics.quantiles(ratios, method="inclusive"))


@dataclass
class Race:
    rounds: int
    settle: Callable[[], object]
    """Ends each timing: it waits for devices and ranks."""
    on_gpu: bool = False

    @classmethod
    def on(cls, device: str, rounds: int) -> "Race":
        """For one process."""
        if device == "cpu":
            return cls(rounds, lambda: None)
        return cls(rounds, partial(torch.get_device_module(device).synchronize, device), True)

    def run(
        self, work: str, contenders: Sequence[Contender], repeats: int = 1, apart: float = 0.01
    ) -> list[Row]:
        """Checks that the contenders agree, then times them. FuseStep must be the first. After two
        steps, the weights must differ by less than `apart` times the distance that they moved."""
        ours, *peers = contenders
        start = [weight.detach().clone() for weight in ours.weights()]
        for contender in contenders:
            self._time(contender, 2)
        result = ours.weights()
        for peer in peers:
            _check_agreement(f"{work}, {peer.name}", start, result, peer.weights(), apart)
        del start, result
        return self.compare(work, contenders, repeats)

    def compare(self, work: str, contenders: Sequence[Contender], repeats: int = 1) -> list[Row]:
        """Times the contenders without checking that they agree."""
        peers = contenders[1:]
        if self.on_gpu:  # the first step after a wait finds the queue empty and the clocks low
            repeats = max(repeats, _STEPS_ON_GPU)
            warm = time.perf_counter() + _WARM_UP_SECONDS
            while time.perf_counter() < warm:
                self._time(contenders[0], repeats)
        rounds = [[self._time(each, repeats) for each in contenders] for _ in range(self.rounds)]
        own_times, *peer_times = zip(*rounds, strict=True)
        pairs = zip(peers, peer_times, strict=True)
        return [row_of(work, peer.name, own_times, times) for peer, times in pairs]

    def _time(self, contender: Contender, repeats: int) -> float:
        if not self.on_gpu:
            wait_for_idle_threads()
        self.settle()
        start = time.perf_counter()
        for _ in range(repeats):
            contender.step()
        self.settle()
        return (time.perf_counter() - start) / repeats


def wait_for_idle_threads() -> None:
    """JAX frees its temporaries after a step has returned, which would slow the next contender."""
    pause = 0.01
    for _ in range(50):
        before = time.process_time()
        time.sleep(pause)
        if time.process_time() - before < pause / 10:
            return


@torch.no_grad()
def _check_agreement(
    what: str,
    start: Sequence[torch.Tensor],
    ours: Sequence[torch.Tensor],
    theirs: Sequence[torch.Tensor],
    share: float,
) -> None:
    for index, (before, own, other) in enumerate(zip(start, ours, theirs, strict=True)):
        apart, moved = torch.dist(own, other).item(), torch.dist(own, before).item()
        if not apart < share * moved:
            raise RuntimeError(f"{what}: tensor {index} moved {moved:.3g} and is {apart:.3g} apart")
