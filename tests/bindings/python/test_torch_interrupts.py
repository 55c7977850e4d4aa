# SPDX-License-Identifier: Apache-2.0
"""Ctrl-C between any two lines of a step, and the cost of many groups."""

import itertools
import sys
from contextlib import contextmanager, suppress

import pytest
import torch
from twins import holds, ones

from fusestep.torch import DistributedFusedLamb, FusedAdam, FusedLion


@contextmanager
def on_each_line(call):
    """Calls `call(frame)` before each line that runs in the fusestep package."""

    def trace(frame, event, _):
        if not frame.f_globals.get("__name__", "").startswith("fusestep"):
            return None
        if event == "line":
            call(frame)
        return trace

    former = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(former)


def first_step(optimizer):
    return 0


def after_a_load(optimizer):
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    return 1


def after_a_new_group(optimizer):
    optimizer.step()
    optimizer.add_param_group({"params": [ones(2)]})
    return 1


@pytest.mark.parametrize("prepare", [first_step, after_a_load, after_a_new_group])
@pytest.mark.parametrize("options", [{}, {"moments": "int8", "master_weights": "remainder"}])
def test_the_step_after_an_interrupt_works(prepare, options):
    interrupted = set()

    def interrupt(frame):
        if (place := (frame.f_code, frame.f_lineno)) not in interrupted:
            interrupted.add(place)
            raise KeyboardInterrupt

    for attempt in itertools.count():
        param = ones(4096, dtype=torch.bfloat16)
        optimizer = FusedLion([param], lr=0.125, betas=(0.5, 0.5), **options)
        before = prepare(optimizer)
        with suppress(KeyboardInterrupt), on_each_line(interrupt):
            optimizer.step()
        optimizer.step()
        steps = int(optimizer.state[param]["step"])
        assert steps in (before + 1, before + 2)
        assert holds(param, 1 - steps / 8) and holds(
            optimizer.read_state(param, "exp_avg"), 1 - 0.5**steps
        )
        if len(interrupted) == attempt:
            break
    assert attempt > 100


@pytest.mark.parametrize("make", [FusedAdam, DistributedFusedLamb])
def test_work_grows_linearly_with_the_groups(make):
    """Counts the calls of Python functions, in PyTorch too, as a clock would be noisy."""

    def calls(groups):
        counter = itertools.count()
        groups = [{"params": [ones(2)]} for _ in range(groups)]
        sys.setprofile(lambda *_: next(counter))
        try:
            optimizer = make(groups)
            for _ in range(2):
                optimizer.step()
                optimizer.load_state_dict(optimizer.state_dict())
        finally:
            sys.setprofile(None)
        return next(counter)

    calls(1)  # for PyTorch's imports
    assert calls(200) < 4.1 * calls(50)
