# SPDX-License-Identifier: Apache-2.0
from common import BATCH, LAST, groups_of, new_model, weights_of, whole_batch
from transformers import Trainer, TrainerCallback, TrainingArguments

VARIANTS = ["fp32 moments", "8-bit moments"]
WITHOUT_PEER = VARIANTS[1:]


def train(run):
    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == run.last_step:
                control.should_save = control.should_training_stop = True

    batches = map(whole_batch, range(LAST))
    rows = [{"x": x, "y": y} for each in batches for x, y in zip(*each.values(), strict=True)]
    arguments = TrainingArguments(
        run.folder,
        max_steps=LAST,
        per_device_train_batch_size=BATCH // 2,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    assert arguments.world_size == 2
    model = new_model()
    options = {"moments": "int8"} if run.variant in WITHOUT_PEER else {}
    optimizers = run.make_optimizer(groups_of(model), **options), None
    trainer = Trainer(model, arguments, train_dataset=rows, optimizers=optimizers, callbacks=[Stop])
    trainer.train(resume_from_checkpoint=run.resumes)
    return weights_of(model)
