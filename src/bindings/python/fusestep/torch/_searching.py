# SPDX-License-Identifier: Apache-2.0
"""The drop-ins for `torch.optim.LBFGS`, whose steps call a closure and search along lines."""

from collections.abc import Callable
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from .. import Broyden, Error, Lbfgs, Report, _native, _ranks
from .._settings import Communicator
from . import _tensors
from ._search_engine import SEARCH_KEY, SearchEngine, State, bounds_of

_SHARED_KEYS = "max_iter", "max_eval", "tolerance_grad", "tolerance_change", "history_size"


class _Searching(Optimizer):
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float | None = None,
        tolerance_change: float | None = None,
        history_size: int = 100,
        line_search_fn: str | None = None,
        *,
        narrow_history: bool = False,
        lower_bound: float | None = None,
        upper_bound: float | None = None,
        comm: Communicator | None = None,
    ) -> None:
        if line_search_fn not in (None, "strong_wolfe"):
            raise ValueError(f"line_search_fn is {line_search_fn!r}, expected None or strong_wolfe")
        defaults = {
            "lr": lr,
            "max_iter": max_iter,
            "max_eval": max_iter * 5 // 4 if max_eval is None else max_eval,
            "tolerance_grad": tolerance_grad,
            "tolerance_change": tolerance_change,
            "history_size": history_size,
            "line_search_fn": line_search_fn,
            "narrow_history": narrow_history,
            "lower_bound": lower_bound,
            "upper_bound": upper_bound,
        }
        super().__init__(params, defaults)
        self._comm = comm
        self._limits: dict[Tensor, dict[str, Tensor]] = {}
        self._engine: SearchEngine | None = None
        self._built_for: object = None
        if comm is not None:  # it gives all ranks the same weights
            self._current_engine()

    def _rule(self) -> Lbfgs | Broyden:
        raise NotImplementedError

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _description(self) -> object:
        """All that the engine is built from."""
        weights = [
            (each.data_ptr(), each.shape, each.stride(), each.dtype, each.requires_grad)
            for each in map(_tensors.local, self._params())
        ]
        return self._rule(), weights, list(map(bounds_of, self.param_groups))

    def _current_engine(self) -> SearchEngine:
        """A new engine takes over the search if its parameters have the same shapes."""
        for key in *_SHARED_KEYS, "narrow_history":
            if len({group[key] for group in self.param_groups}) > 1:
                raise ValueError(f"the groups differ in {key}, but all share one search")
        if self._engine is None or self._built_for != self._description():
            state = {} if self._engine is None else self._engine.state()
            engine = SearchEngine(self._rule(), self.param_groups, self._limits, self._comm)
            if engine.fits(state):
                engine.load(state)
            self._engine, self._built_for = engine, self._description()
        return self._engine

    def step(self, closure: Callable[[], Any]) -> Any:  # type: ignore[override]
        """Takes up to `max_iter` iterations, and returns the closure's first loss. The parameters
        then hold the best point. The closure may be another function at each call of `step`."""
        engine = self._current_engine()
        engine.library.objective_changed()
        start = before = engine.library.report()
        losses: list[Any] = []
        failures = _native.failed_agreements()
        try:
            while True:
                with torch.enable_grad():  # type: ignore[no-untyped-call]
                    loss = closure()
                if loss is None:
                    raise Error("the closure returned None, expected the loss")
                losses = losses or [loss]
                engine.step(float(loss.detach() if torch.is_tensor(loss) else loss))
                report = engine.library.report()
                if report.finished or self._has_done_enough(start, before, report):
                    break
                before = report
        except BaseException as error:
            if self._comm is not None and isinstance(error, Exception):
                _ranks.announce(error, failures, engine.library._handle)
            # An interrupt reaches the ranks at different places, so they cannot do this together.
            if self._comm is None or isinstance(error, Exception):
                engine.restore_best()
            raise
        engine.restore_best()
        counts = self.state[self._params()[0]]
        counts["n_iter"] = counts.get("n_iter", 0) + report.iterations - start.iterations
        counts["func_evals"] = counts.get("func_evals", 0) + report.evaluations - start.evaluations
        return losses[0]

    def _has_done_enough(self, start: Report, before: Report, now: Report) -> bool:
        """A step does not end before its first line search has."""
        group, iterations = self.param_groups[0], now.iterations - start.iterations
        least_gradient, least_change = group["tolerance_grad"], group["tolerance_change"]
        if least_gradient is not None and now.projected_gradient_norm <= least_gradient:
            return True
        has_moved = now.iterations > before.iterations
        if least_change is not None and has_moved and abs(before.loss - now.loss) < least_change:
            return True
        is_used_up = now.evaluations - start.evaluations >= group["max_eval"]
        return bool(iterations >= group["max_iter"] or (iterations > 0 and is_used_up))

    def report(self) -> Report:
        """Returns the loss at the best point, the gradient's norm there, and the counts. It says
        `finished` if the latest step could find no lower loss."""
        return (self._engine or self._current_engine()).library.report()

    def set_limits(
        self,
        param: Tensor,
        *,
        lower_bound: Tensor | EllipsisType | None = ...,
        upper_bound: Tensor | EllipsisType | None = ...,
        step_factor: Tensor | EllipsisType | None = ...,
    ) -> None:
        """Gives each cell of a parameter its own bounds, and a factor that preconditions it. A
        factor of 0 freezes the cell. None removes one, and those that you leave out stay."""
        if not any(param is each for each in self._params()):
            raise Error("set_limits got a tensor that is not among the optimizer's parameters")
        given = {"lower_bound": lower_bound, "upper_bound": upper_bound, "step_factor": step_factor}
        self._limits[param] = _tensors.changed_limits(self._limits.get(param, {}), given, param)
        self._built_for = None

    def state_dict(self) -> dict[str, Any]:
        """Returns a copy of the state. With `comm`, all ranks call it, and each gets all of it."""
        with self.register_state_dict_post_hook(lambda _, saved: self._complete(saved), True):
            saved: dict[str, Any] = super().state_dict()
        return saved

    def _complete(self, saved: dict[str, Any]) -> None:
        for place, entry in ({} if self._engine is None else self._engine.state()).items():
            saved["state"][place] = saved["state"].get(place, {}) | entry

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads the result of `state_dict`. Of PyTorch's class it takes the settings and counts."""
        state: State = state_dict["state"]
        counts = {key: n for key, n in state.get(0, {}).items() if key in ("n_iter", "func_evals")}
        groups = [self.defaults | group for group in state_dict["param_groups"]]
        former = {"state": self.state, "param_groups": self.param_groups, "_engine": self._engine}
        # PyTorch would round the search's doubles to the first parameter's type.
        super().load_state_dict({"state": {0: counts} if counts else {}, "param_groups": groups})
        self._engine = None
        if SEARCH_KEY not in state.get(0, {}):
            return
        if not (engine := self._current_engine()).fits(state):
            vars(self).update(former, _built_for=None)
            raise ValueError("the state is that of another rule, or of other parameters")
        engine.load(state)

    def __getstate__(self) -> dict[str, Any]:
        search = None if self._engine is None else self._engine.state()
        own = {"_comm": self._comm, "_limits": list(self._limits.items()), SEARCH_KEY: search}
        return super().__getstate__() | own

    def __setstate__(self, state: dict[str, Any]) -> None:
        """PyTorch also calls this at the end of `load_state_dict`."""
        state = dict(state)
        search = state.pop(SEARCH_KEY, None)
        if "_limits" in state:
            state |= {"_limits": dict(state["_limits"]), "_engine": None, "_built_for": None}
        super().__setstate__(state)
        if search is not None and (engine := self._current_engine()).fits(search):
            engine.load(search)


class FusedLBFGS(_Searching):
    """L-BFGS with bounds, with the arguments and the closure of `torch.optim.LBFGS`. It always
    searches along its direction, so `lr` has no effect. The tolerances are off unless given."""

    def _rule(self) -> Lbfgs:
        group = self.param_groups[0]
        return Lbfgs(
            history_size=group["history_size"], narrow_history=group["narrow_history"], tolerance=0
        )


class FusedBroyden(_Searching):
    """Self-scaled Broyden, with the arguments of `FusedLBFGS`. It keeps a dense matrix of 4 N^2
    bytes for N weights in place of a history, and takes no bounds."""

    def _rule(self) -> Broyden:
        return Broyden(tolerance=0)
