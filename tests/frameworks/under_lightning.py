# SPDX-License-Identifier: Apache-2.0
import lightning
import torch
from common import FIRST, batch, groups_of, new_model, weights_of
from lightning.pytorch.plugins import MixedPrecision

VARIANTS = ["fp32, clipped", "bf16-mixed, clipped", "16-mixed, clipped"]


class Module(lightning.LightningModule):
    def __init__(self, run):
        super().__init__()
        self.model, self.make_optimizer = new_model(), run.make_optimizer

    def configure_optimizers(self):
        return self.make_optimizer(groups_of(self.model))

    def training_step(self, _):
        return self.model(**batch(self.global_step))["loss"]

    def on_train_batch_end(self, *_):
        assert self.optimizers().state_dict()["state"][0]["step"] == self.global_step


def train(run):
    precision = run.variant.partition(",")[0]
    # Lightning makes a GradScaler only for a GPU.
    scaler = torch.amp.GradScaler("cpu", 256.0) if precision == "16-mixed" else None
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        plugins=[] if precision == "fp32" else [MixedPrecision(precision, "cpu", scaler)],
        gradient_clip_val=0.5,
        max_steps=run.last_step,
        barebones=True,
    )
    module, path = Module(run), run.folder / "last.ckpt"
    trainer.fit(module, range(FIRST), ckpt_path=path if run.resumes else None)
    trainer.save_checkpoint(path)
    return weights_of(module)
