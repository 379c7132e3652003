"""Teaches a tiny GPT-2 to count. It does not import trialog, and runs under it unchanged."""

import argparse
import random

import transformers

NUMBERS = 32


def runs_of_numbers(count: int) -> list[dict[str, list[int]]]:
    """Rows that count up from a random number by a random step."""
    starts = [(random.randrange(NUMBERS), random.randint(1, 3)) for _ in range(count)]
    rows = [[(first + step * i) % NUMBERS for i in range(12)] for first, step in starts]
    return [{"input_ids": row, "labels": row} for row in rows]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    transformers.set_seed(0)
    sizes = {"n_positions": 12, "n_embd": 32, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(vocab_size=NUMBERS, bos_token_id=0, eos_token_id=0, **sizes)
    options = transformers.TrainingArguments(
        "counting",
        num_train_epochs=parser.parse_args().epochs,
        learning_rate=1e-2,
        logging_steps=8,
        eval_strategy="epoch",
        report_to="none",
    )
    trainer = transformers.Trainer(
        transformers.GPT2LMHeadModel(config),
        options,
        train_dataset=runs_of_numbers(256),
        eval_dataset=runs_of_numbers(32),
    )
    trainer.train()
