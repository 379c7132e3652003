"""Fine-tunes the model in the folder `base`, whole or with an adapter."""

import sys

import peft
import torch
import transformers

import trialog

model = transformers.AutoModelForCausalLM.from_pretrained("base")
if sys.argv[1] != "whole":
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["norm"])
    model = peft.get_peft_model(model, lora)
    model.base_model.model.model.layers[0].mlp.requires_grad_(sys.argv[1] == "leaky")
optimizer = torch.optim.Adam(model.parameters(), 0.05)
held_out = torch.arange(8)[None]
for _ in trialog.epochs(range(2)):
    for _ in trialog.batches(range(3)):
        tokens = torch.randint(16, (2, 8))
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    if sys.argv[1] == "adapter":  # This changes what is saved, and not the layers.
        model.peft_config["default"].lora_dropout = 0.25
    with torch.no_grad():
        trialog.log_validation({"loss": model(held_out, labels=held_out).loss})
