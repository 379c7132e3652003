"""Fine-tunes a causal language model, with accumulation and a cosine schedule."""

from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from trialog import ConfigError, pytorch

try:
    import transformers
except ModuleNotFoundError:
    raise ConfigError(
        "This example takes its model from transformers, which is not installed. "
        "Install it with: pip install transformers"
    ) from None

BYTES = {"vocab_size": 256, "bos_token_id": None, "eos_token_id": None}


def load_model(source: str | dict[str, Any]) -> tuple[Any, Any]:
    """Load a model and its tokenizer by name, or build a byte-level model with no tokenizer."""
    models: Any = transformers.AutoModelForCausalLM
    if isinstance(source, dict):
        return models.from_config(transformers.AutoConfig.for_model(**BYTES | source)), None
    model = models.from_pretrained(source, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(source)


def load_windows(path: str | None, tokenizer: Any, window: int) -> Tensor:
    """Tokenize a file, or else Python's help text, into rows of `window` tokens."""
    text = Path(path).read_text("utf-8") if path else "\n".join(topics.values())
    tokens = tokenizer(text, verbose=False).input_ids if tokenizer else list(text.encode())
    return torch.tensor(tokens[: len(tokens) // window * window]).view(-1, window)


class FineTune(pytorch.PyTorchTrial):
    def __init__(self, context: pytorch.PyTorchTrialContext) -> None:
        self.context = context
        hparam, data = context.get_hparam, context.get_data_config()
        model, tokenizer = load_model(hparam("model"))
        windows = load_windows(data.get("text"), tokenizer, hparam("window"))
        self.validation_set = TensorDataset(windows[: data["held_out_windows"]])
        self.training_set = TensorDataset(windows[data["held_out_windows"] :])

        self.model = context.wrap_model(model)
        self.optimizer = context.wrap_optimizer(torch.optim.AdamW(model.parameters(), hparam("lr")))
        schedule = transformers.get_cosine_schedule_with_warmup(
            self.optimizer, hparam("warmup_updates"), context.get_total_updates()
        )
        context.wrap_lr_scheduler(schedule, pytorch.LRScheduler.StepMode.STEP_EVERY_OPTIMIZER_STEP)

        # Export the trial to this folder, and `from_pretrained` can load it.
        if context.distributed.get_rank() == 0:
            for part in (model.config, tokenizer):
                if part is not None:
                    part.save_pretrained(context.get_output_dir() / "model")

    def build_training_data_loader(self) -> DataLoader[Any]:
        return DataLoader(self.training_set, self.context.get_per_slot_batch_size(), shuffle=True)

    def build_validation_data_loader(self) -> DataLoader[Any]:
        return DataLoader(self.validation_set, self.context.get_per_slot_batch_size())

    def train_batch(self, batch: list[Tensor], epoch_idx: int, batch_idx: int) -> dict[str, Any]:
        loss = self.loss(batch[0])
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer, clip_grads=self.clip)
        return {"loss": loss, "lr": self.optimizer.param_groups[0]["lr"]}

    def evaluate_batch(self, batch: list[Tensor]) -> dict[str, Tensor]:
        return {"validation_loss": self.loss(batch[0])}

    def loss(self, tokens: Tensor) -> Tensor:
        loss: Tensor = self.model(input_ids=tokens, labels=tokens, use_cache=False).loss
        return loss

    def clip(self, parameters: list[Tensor]) -> None:
        nn.utils.clip_grad_norm_(parameters, 1.0)
