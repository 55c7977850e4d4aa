# SPDX-License-Identifier: Apache-2.0
import deepspeed
import torch
from common import BATCH, batch, groups_of, new_model, start_process_group
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

VARIANTS = ["ZeRO-1", "ZeRO-2", "ZeRO-3"]


def train(run):
    start_process_group()
    model = new_model()
    config = {
        "train_batch_size": BATCH,
        "gradient_clipping": 0.5,
        "zero_optimization": {"stage": int(run.variant[-1]), "reduce_bucket_size": 1000},
        "zero_allow_untested_optimizer": True,
    }
    optimizer = run.make_optimizer(groups_of(model))
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    if run.resumes:
        engine.load_checkpoint(str(run.folder))
    moments = []
    for step in run.steps:
        engine.backward(engine(**batch(step))["loss"])
        engine.step()
        moments.append(safe_get_full_optimizer_state(model.output.weight, "exp_avg").clone())
    assert not any(map(torch.equal, moments, moments[1:])), "DeepSpeed holds a stale moment"
    engine.save_checkpoint(str(run.folder))
    return torch.cat([safe_get_full_fp32_param(param).flatten() for param in model.parameters()])
