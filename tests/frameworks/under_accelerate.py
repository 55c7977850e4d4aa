# SPDX-License-Identifier: Apache-2.0
import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from common import batch, groups_of, new_model, weights_of


def check_sees_an_overflow(run):
    """On a CPU, Accelerate makes no scaler by itself."""
    param, scaler = torch.nn.Parameter(torch.ones(1)), torch.amp.GradScaler("cpu")
    optimizer = AcceleratedOptimizer(run.make_optimizer([param]), scaler=scaler)
    for gradient in 1.0, torch.inf, 1.0:
        param.grad = scaler.scale(torch.full((1,), gradient))
        optimizer.step()
        assert optimizer.step_was_skipped == (gradient != 1)


def train(run):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    assert accelerator.num_processes == 2
    check_sees_an_overflow(run)
    model = new_model()
    model, optimizer = accelerator.prepare(model, run.make_optimizer(groups_of(model)))
    if run.resumes:
        accelerator.load_state(run.folder)
    for step in run.steps:
        for half in range(2):
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch(2 * step + half))["loss"])
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
    accelerator.wait_for_everyone()
    accelerator.save_state(run.folder)
    return weights_of(model)
