"""A job under the transformers `Trainer`, with a small GPT-2 in place of the job's net."""

import torch
import transformers
import work


class Stamping(transformers.TrainerCallback):
    def __init__(self, job):
        self.stamp = work.stamper(job)

    def on_step_end(self, args, state, control, **_):
        self.stamp(state.global_step)


def main(job):
    torch.set_num_threads(1)
    sizes = {"vocab_size": 256, "n_positions": 32, "n_embd": 64, "n_layer": 2, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(256, (1024, 32))]
    options = transformers.TrainingArguments(
        "checkpoints",
        max_steps=job.batches,
        logging_steps=job.step,
        save_steps=job.save_batches,
        save_total_limit=1,
        disable_tqdm=True,
        report_to="none",
        use_cpu=True,
    )
    transformers.Trainer(model, options, train_dataset=rows, callbacks=[Stamping(job)]).train()


main(work.read_job())
