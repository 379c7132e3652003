"""A trial as one would write it for Determined. The test changes its two imports."""

from collections.abc import Sequence
from typing import Any, cast

import determined as det
import torch
from determined import pytorch
from torch import nn


def blobs(count: int) -> torch.utils.data.Dataset:
    points = torch.randn(count, 2, generator=torch.Generator().manual_seed(count))
    return torch.utils.data.TensorDataset(points, (points.sum(1) > 0).long())


class BlobTrial(pytorch.PyTorchTrial):
    def __init__(self, context: pytorch.PyTorchTrialContext) -> None:
        self.context = context
        self.download_directory = f"data-rank{context.distributed.get_rank()}"
        width = context.get_hparam("width")
        if width < 1:
            raise det.InvalidHP("The width must be positive.")
        layers = nn.Linear(2, width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, 2)
        self.model = context.wrap_model(nn.Sequential(*layers))
        self.optimizer = context.wrap_optimizer(
            torch.optim.SGD(self.model.parameters(), lr=context.get_hparam("learning_rate")),
            backward_passes_per_step=1,
        )
        context.wrap_lr_scheduler(
            torch.optim.lr_scheduler.StepLR(self.optimizer, step_size=1, gamma=0.5),
            step_mode=pytorch.LRScheduler.StepMode.STEP_EVERY_EPOCH,
        )

    def build_training_data_loader(self) -> pytorch.DataLoader:
        records = self.context.get_experiment_config()["records_per_epoch"]
        size = self.context.get_per_slot_batch_size()
        return pytorch.DataLoader(blobs(records), batch_size=size, shuffle=True)

    def build_validation_data_loader(self) -> pytorch.DataLoader:
        records = self.context.get_data_config()["held_out"]
        return pytorch.DataLoader(blobs(records), batch_size=self.context.get_global_batch_size())

    def train_batch(
        self, batch: pytorch.TorchData, epoch_idx: int, batch_idx: int
    ) -> dict[str, Any]:
        points, labels = cast(Sequence[torch.Tensor], batch)
        loss = nn.functional.cross_entropy(self.model(points), labels)
        self.context.backward(loss)
        self.context.step_optimizer(
            self.optimizer, clip_grads=lambda params: nn.utils.clip_grad_norm_(params, 5.0)
        )
        return {"loss": loss, "lr": self.context.lr_schedulers[0].get_last_lr()[0]}

    def evaluate_batch(self, batch: pytorch.TorchData, batch_idx: int) -> dict[str, Any]:
        points, labels = cast(Sequence[torch.Tensor], batch)
        return {"accuracy": self.model(points).argmax(1).eq(labels).sum().item() / len(labels)}
