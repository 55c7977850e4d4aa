# SPDX-License-Identifier: Apache-2.0
"""Counts the evaluations that L-BFGS and SciPy's L-BFGS-B need on public test problems.

The problems are CUTEst's, in the S2MPJ translation of Gratton and Toint that OptiProfiler ships.
"""

import statistics
import timeit
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from optiprofiler.problem_libs.s2mpj import s2mpj_load, s2mpj_select
from scipy.optimize import Bounds, minimize

import fusestep

Vector: TypeAlias = NDArray[np.float64]
Objective: TypeAlias = Callable[[Vector], tuple[float, Vector]]
Solver: TypeAlias = Callable[[Objective, Vector, Vector, Vector], None]

MOST_EVALUATIONS = 1000
TOLERANCE = 1e-5
"""For the largest element of the projected gradient, as in L-BFGS-B's own report."""
PAIRS = 10
SLOW_TO_LOAD = "DIAMON", "DMN", "SPECAN"


def with_fusestep(objective: Objective, x: Vector, lower: Vector, upper: Vector) -> None:
    gradient = np.empty_like(x)
    group = fusestep.Group("x", fusestep.Lbfgs(history_size=PAIRS, tolerance=0))
    optimizer = fusestep.Optimizer(
        [group.add("x", x, gradient, lower_bound=lower, upper_bound=upper)]
    )
    while not optimizer.report().finished:
        loss, gradient[:] = objective(x)
        optimizer.step(loss=loss)


def with_scipy(objective: Objective, x: Vector, lower: Vector, upper: Vector) -> None:
    options = {"maxcor": PAIRS, "ftol": 0, "gtol": 0}
    minimize(
        objective, x, jac=True, method="L-BFGS-B", bounds=Bounds(lower, upper), options=options
    )


def evaluations(solver: Solver, problem: Any) -> int | None:
    """The same test stops both solvers. Returns None if this one does not get there."""
    lower, upper = np.array(problem.xl), np.array(problem.xu)
    norms: list[float] = []

    def objective(x: Vector) -> tuple[float, Vector]:
        loss, gradient = problem.fun(x), problem.grad(x)
        norms.append(np.abs(np.clip(-gradient, lower - x, upper - x)).max())
        if norms[-1] <= TOLERANCE or len(norms) == MOST_EVALUATIONS:
            raise StopIteration
        return loss, gradient

    with suppress(StopIteration), warnings.catch_warnings(action="ignore"):
        solver(objective, np.clip(problem.x0, lower, upper), lower, upper)
    return len(norms) if norms[-1] <= TOLERANCE else None


def is_quick(problem: Any) -> bool:
    """The others would take hours, since the problems are interpreted Python."""
    return min(timeit.repeat(lambda: problem.grad(problem.x0), number=1, repeat=3)) < 3e-3


def lines() -> Iterator[str]:
    """Takes every quick problem of 8 to 100 unknowns that has no constraints but bounds."""
    for kind, label in ("u", "without bounds"), ("b", "with bounds"):
        names = s2mpj_select({"ptype": kind, "mindim": 8, "maxdim": 100, "oracle": 1})
        names = [name for name in names if not name.startswith(SLOW_TO_LOAD)]
        counts = [
            [evaluations(solver, problem) for solver in (with_fusestep, with_scipy)]
            for problem in filter(is_quick, map(s2mpj_load, names))
        ]
        ratios = [ours / theirs for ours, theirs in counts if ours and theirs]
        solved = [sum(map(bool, each)) for each in zip(*counts, strict=True)]
        low, _, high = statistics.quantiles(ratios)
        yield (
            f"{len(counts)} problems {label}: we solve {solved[0]} and SciPy {solved[1]}. On the "
            f"{len(ratios)} that both solve, we take {statistics.geometric_mean(ratios):.2f} times "
            f"its evaluations (geometric mean; quartiles {low:.2f} and {high:.2f})"
        )
