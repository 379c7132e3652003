"""Trains with dropout and noisy data under a library, which saves its own checkpoint at each step.

The arguments are the library, and the step of its own checkpoint to resume from, if any.
"""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, default_collate

EPOCHS, BATCH = 3, 4


class Noisy(Dataset):
    def __len__(self):
        return 8 * BATCH

    def __getitem__(self, index):
        return {"x": torch.randn(4) * 0.1 + index / len(self)}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.2), nn.Tanh(), nn.Linear(16, 4))

    def forward(self, x):
        return {"loss": (self.layers(x) - x).square().mean()}


def with_lightning(net, step):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def training_step(self, batch):
            return self.net(**batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        "saved", "{step}", save_top_k=-1, every_n_train_steps=1
    )
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=EPOCHS, callbacks=saver, logger=False)
    loader = DataLoader(Noisy(), BATCH, shuffle=True)
    trainer.fit(Module(), loader, ckpt_path=step and f"saved/step={step}.ckpt")


def with_transformers(net, step):
    import transformers

    options = transformers.TrainingArguments(
        "saved",
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH,
        save_steps=1,
        report_to="none",
        use_cpu=True,
    )
    trainer = transformers.Trainer(net, options, default_collate, Noisy())
    trainer.train(resume_from_checkpoint=step and f"saved/checkpoint-{step}")


torch.manual_seed(0)
net = Net()
train = with_lightning if sys.argv[1] == "Lightning" else with_transformers
train(net, sys.argv[2] if sys.argv[2:] else None)
torch.save(net.state_dict(), "final.pt")
