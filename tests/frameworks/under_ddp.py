# SPDX-License-Identifier: Apache-2.0
import torch
from common import batch, groups_of, new_model, start_process_group, weights_of
from torch.nn.parallel import DistributedDataParallel

VARIANTS = ["eager", "compiled model and step"]


def train(run):
    start_process_group()
    model = DistributedDataParallel(new_model())
    optimizer = run.make_optimizer(groups_of(model))
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    parts, path = (model, optimizer, schedule), run.folder / "state.pt"
    if run.resumes:
        for part, saved in zip(parts, torch.load(path), strict=True):
            part.load_state_dict(saved)
    forward, update = model, optimizer.step
    if run.variant != "eager":
        forward, update = (
            torch.compile(model, backend="aot_eager"),
            torch.compile(update, backend="aot_eager"),
        )
    for step in run.steps:
        optimizer.zero_grad()
        forward(**batch(step))["loss"].backward()
        update()
        schedule.step()
    torch.distributed.barrier()
    if torch.distributed.get_rank() == 0:
        run.folder.mkdir(parents=True, exist_ok=True)
        torch.save([part.state_dict() for part in parts], path)
    return weights_of(model)
