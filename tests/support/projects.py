"""Small projects on disk, whose trials report what their code and files hold."""

import trialog

TRIAL = """
import torch
from trialog import pytorch

class T(pytorch.PyTorchTrial):
    def __init__(self, context):
        self.context = context
        self.model = context.wrap_model(torch.nn.Linear(1, 1))
        self.optimizer = context.wrap_optimizer(torch.optim.SGD(self.model.parameters(), 0.1))

    def build_training_data_loader(self):
        return torch.utils.data.DataLoader(torch.ones(4, 1))

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.context.backward(self.model(batch).sum())
        self.context.step_optimizer(self.optimizer)
        return seen()
"""


def lay_out(folder, files):
    """Write each file. The text `-> TARGET` makes a link."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if text.startswith("-> "):
            (folder / name).symlink_to(text.removeprefix("-> "))
        else:
            (folder / name).write_text(text)
    return folder


def config_in(folder, entrypoint, **code):
    folder.mkdir(parents=True, exist_ok=True)
    values = {"entrypoint": entrypoint, "searcher": {"max_length": 20}, "code": code}
    return trialog.Config.from_dict(values | {"resources": {"threads": 1}}, folder)


def one_batch(runtime, folder, config=None, **options):
    """Train one batch in a new worker, and return what the trial's function `seen` gave."""
    with runtime.open_trial(folder, config, **options) as trial:
        return trial.train(1).avg_metrics
