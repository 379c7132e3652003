"""A job under Lightning."""

import datetime
from pathlib import Path

import lightning.pytorch as lightning
import nets
import torch
import work


class Module(lightning.LightningModule):
    def __init__(self, job):
        super().__init__()
        self.job = job
        self.model = nets.build_model(job)
        self.stamp = work.stamper(job)

    def configure_optimizers(self):
        return nets.build_optimizer(self.job, self.model)

    def training_step(self, batch):
        loss = nets.loss_of(self.model, batch)
        if (self.global_step + 1) % self.job.step == 0:  # Cheaper than logging every batch.
            self.log("loss", loss)
        return loss

    def on_train_batch_end(self, *_):
        self.stamp(self.global_step)


def main(job):
    torch.set_num_threads(1)
    checkpoint, when = Path("checkpoints/state.ckpt"), {}
    if job.save_batches:
        when = {"every_n_train_steps": job.save_batches}
    elif job.save_seconds:
        when = {"train_time_interval": datetime.timedelta(seconds=job.save_seconds)}
    saver = lightning.callbacks.ModelCheckpoint(
        checkpoint.parent, checkpoint.stem, enable_version_counter=False, **when
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_steps=job.batches,
        logger=lightning.loggers.CSVLogger("."),
        log_every_n_steps=job.step,
        callbacks=[saver] if when else [],
        enable_checkpointing=bool(when),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    latest = checkpoint if checkpoint.exists() else None
    trainer.fit(Module(job), nets.build_loader(job), ckpt_path=latest)


main(work.read_job())
