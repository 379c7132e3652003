"""The Keras example, less the seconds that Keras spends importing libraries it can do without."""

import hashlib
import os
import sys
import tempfile

import safetensors.torch

from trialog.pytorch import PyTorchTrial

sys.modules.update(dict.fromkeys(["matplotlib", "pandas", "requests", "scipy.ndimage", "sklearn"]))
with tempfile.TemporaryDirectory() as os.environ["KERAS_HOME"]:
    from trialog.examples.keras_mlp import trial


class Quick(trial.KerasSpirals):
    """Starts from the export `data.weights`, if any, and reports a hash of its weights."""

    def __init__(self, context):
        if context.get_initial_batch():
            trial.build_model()  # So a restored worker's model is the second of its process.
        super().__init__(context)
        if weights := context.get_data_config().get("weights"):
            self.model.load_state_dict(safetensors.torch.load_file(weights), strict=True)

    def evaluate_full_dataset(self, data_loader):
        (batch,) = data_loader
        bits = safetensors.torch.save({k: v.clone() for k, v in self.model.state_dict().items()})
        return super().evaluate_batch(batch) | {"bits": hashlib.sha1(bits).hexdigest()}

    evaluate_batch = PyTorchTrial.evaluate_batch
