# SPDX-License-Identifier: Apache-2.0
import torch
import torch.distributed.checkpoint as dcp
from common import adamw, batch, groups_of, new_model, start_process_group, weights_of, whole_batch
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

VARIANTS = ["fp32", "bf16 with remainders"]


def train(run):
    """With masters, AdamW is given fp32 weights that FSDP2 rounds to bf16 for each pass."""
    start_process_group()
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    model, options, policy = new_model(), {}, MixedPrecisionPolicy()
    if is_narrow := run.variant != "fp32":
        model = model.bfloat16().float() if run.make_optimizer is adamw else model.bfloat16()
        options = {} if run.make_optimizer is adamw else {"master_weights": "remainder"}
        policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    fully_shard(model, mesh=mesh, mp_policy=policy)
    optimizer = run.make_optimizer(groups_of(model), **options)

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    if run.resumes:
        dcp.load(loaded := state(), checkpoint_id=run.folder)
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
    for step in run.steps:
        # Every rank gets the whole batch in bf16, or the rounding would depend on their number.
        model(**(whole_batch if is_narrow else batch)(step))["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
    if not run.resumes:
        dcp.save(state(), checkpoint_id=run.folder)
    if not options:
        return weights_of(model)
    masters = (optimizer.read_state(param, "master_param") for param in model.parameters())
    return torch.cat([master.full_tensor().flatten() for master in masters])
