# SPDX-License-Identifier: Apache-2.0
from accelerate import Accelerator
from common import batch, groups_of, new_model, weights_of


def train(run):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    assert accelerator.num_processes == 2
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
