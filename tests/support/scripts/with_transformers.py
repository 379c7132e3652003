"""transformers scripts that know nothing of trialog. The argument is a style."""

import itertools
import os
import random
import sys

import datasets
import tokenizers
import torch
import transformers
from parts import trace, validating

WORDS = ["[PAD]", "[MASK]", "[UNK]", *"abcdefghij"]
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
CONFIG = transformers.BertConfig(vocab_size=len(WORDS), max_position_embeddings=16, **SIZES)

inner = tokenizers.Tokenizer(
    tokenizers.models.WordLevel({it: i for i, it in enumerate(WORDS)}, "[UNK]")
)
inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
tokenizer = transformers.PreTrainedTokenizerFast(
    tokenizer_object=inner, pad_token="[PAD]", mask_token="[MASK]"
)


def sentences(count):
    texts = [" ".join(random.choices(WORDS[3:], k=random.randint(6, 9))) for _ in range(count)]
    return datasets.Dataset.from_dict(dict(tokenizer(texts)))


def arguments(**options):
    usual = {"per_device_train_batch_size": 2, "learning_rate": 0.02, "use_cpu": True}
    args = transformers.TrainingArguments("files", **usual, **options)
    if not getattr(args, "overwrite_output_dir", True):  # The published scripts once did this.
        assert not os.path.exists("files")
    return args


class Weighted(transformers.Trainer):
    calls = 0

    def get_batch_samples(self, source, count, device):
        return list(itertools.islice(source, count)), None

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        trace("batch") if model.training else validating()
        self.calls += model.training
        outputs = model(**inputs)
        loss = outputs.loss * (1 + self.calls / 10)
        return (loss, outputs) if return_outputs else loss


def everything():
    model = transformers.BertForMaskedLM(CONFIG)
    options = arguments(
        num_train_epochs=9,
        gradient_accumulation_steps=2,
        warmup_steps=2,
        logging_steps=3,
        eval_strategy="steps",
        eval_steps=2,
        eval_on_start=True,
        save_steps=2,
        save_total_limit=1,
        load_best_model_at_end=True,
        metric_for_best_model="stuck",
        report_to="tensorboard",
    )
    trainer = Weighted(
        model,
        options,
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.6, seed=1),
        sentences(10),
        sentences(4),
        tokenizer,
        compute_metrics=lambda _: {"stuck": min(trainer.state.global_step, 4)},
        callbacks=[transformers.EarlyStoppingCallback(2)],
    )
    trainer.train()
    trainer.evaluate()
    trainer.save_model("best")


def adapted():
    import peft

    lora = peft.LoraConfig(r=2, lora_dropout=0.1, target_modules=["query", "value"])
    model = peft.get_peft_model(transformers.BertForSequenceClassification(CONFIG), lora)
    data = sentences(8).add_column("labels", [0, 1] * 4)
    options = arguments(
        num_train_epochs=2, eval_strategy="epoch", save_strategy="epoch", logging_steps=1,
        dataloader_num_workers=1, dataloader_persistent_workers=True, bf16=True, report_to="none",
    )  # fmt: skip
    held_out = {"one": data, "other": data.select([0, 1])}
    collator = transformers.DataCollatorWithPadding(tokenizer)
    transformers.Trainer(model, options, collator, data, held_out).train()


def streamed():
    stream = sentences(10).to_iterable_dataset(2).shuffle(seed=1, buffer_size=4)
    stream = stream.map(
        lambda row: {"input_ids": random.sample(row["input_ids"], len(row["input_ids"]))}
    )
    options = arguments(
        max_steps=8, gradient_accumulation_steps=2, logging_steps=1, report_to="none"
    )
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.6)
    Weighted(transformers.BertForMaskedLM(CONFIG), options, collator, stream).train()


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[sys.argv[1]]()
