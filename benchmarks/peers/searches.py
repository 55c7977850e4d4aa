# SPDX-License-Identifier: Apache-2.0
"""The own time of L-BFGS and Broyden for an iteration, beside that of other libraries.

All minimise the same quadratic with a diagonal Hessian. The time of the objective is taken out.
"""

import time
from collections.abc import Callable, Iterator
from queue import Queue
from threading import Thread
from typing import Any

import numpy as np
import torch
from evaluations import PAIRS, Objective, Vector
from race import Row, row_of, wait_for_idle_threads
from scipy.optimize import minimize

import fusestep

Solver = Callable[[Objective, Vector], object]


class Stopwatch:
    """Runs a solver in a thread of its own, and holds it in the objective between timings."""

    def __init__(self, solver: Solver, size: int) -> None:
        self._curvatures = np.geomspace(1e-6, 1, size)
        self._turns: Queue[bool] = Queue()
        self._times: Queue[float | BaseException] = Queue()
        self._left_at = time.perf_counter()
        self._gradient = np.empty(size)
        self._thread = Thread(target=self._run, args=(solver, np.ones(size)))
        self._thread.start()
        self._latest()

    def _run(self, solver: Solver, start: Vector) -> None:
        try:
            solver(self._objective, start)
            raise RuntimeError(f"{solver} has ended early")
        except BaseException as error:
            self._times.put(error)

    def _objective(self, x: Vector) -> tuple[float, Vector]:
        self._times.put(time.perf_counter() - self._left_at)
        if not self._turns.get():
            raise StopIteration
        np.multiply(self._curvatures, x, out=self._gradient)
        loss = float(np.einsum("i,i", x, self._gradient)) / 2
        self._left_at = time.perf_counter()
        return loss, self._gradient

    def _latest(self) -> float:
        if isinstance(found := self._times.get(), BaseException):
            raise found
        return found

    def seconds(self, evaluations: int) -> float:
        """The solver's time after each of so many more evaluations."""
        wait_for_idle_threads()
        total = 0.0
        for _ in range(evaluations):
            self._turns.put(True)
            total += self._latest()
        return total / evaluations

    def close(self) -> None:
        self._turns.put(False)
        self._thread.join()


def ours(rule: fusestep.Rule) -> Solver:
    def solve(objective: Objective, x: Vector) -> None:
        loss, gradient = objective(x)
        optimizer = fusestep.Optimizer([fusestep.Group("x", rule).add("x", x, gradient)])
        while not optimizer.report().finished:
            optimizer.step(loss=loss)
            loss, _ = objective(x)

    return solve


def of_pytorch(objective: Objective, x: Vector) -> None:
    param = torch.from_numpy(x)

    def closure() -> float:
        loss, gradient = objective(x)
        param.grad = torch.from_numpy(gradient)
        return loss

    options: Any = {"tolerance_grad": 0, "tolerance_change": 0, "line_search_fn": "strong_wolfe"}
    optimizer: Any = torch.optim.LBFGS([param], max_iter=10**6, history_size=PAIRS, **options)
    optimizer.step(closure)


def of_scipy(objective: Objective, x: Vector) -> None:
    options = {"maxcor": PAIRS, "ftol": 0, "gtol": 0}
    minimize(objective, x, jac=True, method="L-BFGS-B", options=options)


def of_petsc(objective: Objective, x: Vector) -> None:
    from petsc4py import PETSc

    def callback(_tao: Any, point: Any, gradient: Any) -> float:
        loss, values = objective(point.array_r)
        # Filling its vector belongs to the objective.
        start = time.perf_counter()
        gradient.array[:] = values
        objective.__self__._left_at += time.perf_counter() - start  # type: ignore[attr-defined]
        return loss

    options = PETSc.Options()
    options["tao_lmvm_mat_type"], options["tao_lmvm_mat_lmvm_hist_size"] = "lmvmdbfgs", PAIRS
    options["tao_lmvm_mat_lmvm_scale_type"] = "scalar"
    tao = PETSc.TAO().create(PETSc.COMM_SELF)
    tao.setType("lmvm")
    tao.setObjectiveGradient(callback)
    tao.setTolerances(0, 0, 0)
    tao.setFromOptions()
    tao.solve(PETSc.Vec().createWithArray(x, comm=PETSc.COMM_SELF))


def race(work: str, solvers: dict[str, Solver], size: int, own: int, rounds: int) -> Iterator[Row]:
    """The first `own` solvers are ours. Timing starts when the histories are full."""
    watches = {name: Stopwatch(solver, size) for name, solver in solvers.items()}
    try:
        for watch in watches.values():
            watch.seconds(PAIRS + 4)
        times = [{name: watch.seconds(2) for name, watch in watches.items()} for _ in range(rounds)]
    finally:
        for watch in watches.values():
            watch.close()
    for name in list(solvers)[:own]:
        for peer in list(solvers)[own:]:
            own_times, peer_times = ([each[key] for each in times] for key in (name, peer))
            yield row_of(work + name, peer, own_times, peer_times)


def lbfgs_rows(rounds: int) -> Iterator[Row]:
    solvers = {
        "": ours(fusestep.Lbfgs(history_size=PAIRS, tolerance=0)),
        ", narrow": ours(fusestep.Lbfgs(history_size=PAIRS, narrow_history=True, tolerance=0)),
        "torch.optim.LBFGS": of_pytorch,
        "SciPy L-BFGS-B": of_scipy,
        "PETSc lmvmdbfgs": of_petsc,
    }
    yield from race("L-BFGS, 8 million", solvers, 8_000_000, 2, rounds)


def of_optimistix(objective: Objective, x: Vector) -> None:
    """Its compiled update of the matrix and its product with the gradient, with unit steps."""
    import equinox
    import jax
    from optimistix import FunctionInfo
    from ssbroyden_optimistix import SSBroyden

    solver = SSBroyden(rtol=0, atol=0)

    def iterate(given: Any, *kept: Any) -> Any:
        (before, point, loss, gradient), (model, state) = given, kept
        found = FunctionInfo.EvalGrad(loss, gradient)
        model, state = solver.update_hessian(before, point, model, found, state, state.step_size)
        return point - model.hessian_inv.mv(gradient), model, state

    compiled = equinox.filter_jit(iterate, donate="all-except-first")
    with jax.enable_x64():
        loss, gradient = objective(x)
        before = jax.numpy.array(x)
        model, state = solver.init_hessian(before, jax.numpy.array(loss), jax.numpy.array(gradient))
        point = before - gradient
        while True:
            given = before, point, *map(jax.numpy.array, objective(np.asarray(point)))
            before, (point, model, state) = (
                point,
                jax.block_until_ready(compiled(given, model, state)),
            )


def of_memory(objective: Objective, x: Vector) -> None:
    """Reads and writes one triangle."""
    triangle = torch.ones(len(x) * (len(x) + 1) // 2, dtype=torch.float64)
    while True:
        objective(x)
        triangle.neg_()


def broyden_rows(rounds: int) -> Iterator[Row]:
    solvers = {
        "": ours(fusestep.Broyden(tolerance=0)),
        "ssbroyden-optimistix": of_optimistix,
        "a sweep of one triangle": of_memory,
    }
    yield from race("Broyden, 10,000 weights", solvers, 10_000, 1, rounds)
