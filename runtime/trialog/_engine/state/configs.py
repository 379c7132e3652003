"""The configs of the models of transformers and PEFT, which an export must have as trained."""

import contextlib
import json
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch


def read(models: Sequence[torch.nn.Module]) -> list[dict[str, str]]:
    """For each model, the JSON of each plain option of its configs."""
    return [{place: text for place, _, _, text in _options(each)} for each in models]


def write(model: torch.nn.Module, saved: dict[str, str]) -> None:
    for place, config, name, text in list(_options(model)):
        if saved.get(place, text) != text:
            setattr(config, name, json.loads(saved[place]))


def is_adapted(model: object) -> bool:
    return _is_a(model, "peft.peft_model", "PeftModel")


def is_pretrained(model: object) -> bool:
    return is_adapted(model) or _is_a(model, "transformers.modeling_utils", "PreTrainedModel")


def _is_a(model: object, module: str, kind: str) -> bool:
    return isinstance(model, getattr(sys.modules.get(module), kind, ()))


def _options(model: torch.nn.Module) -> Iterator[tuple[str, Any, str, str]]:
    parts: Any = model.named_modules() if "transformers.modeling_utils" in sys.modules else ()
    for path, part in ((path, it) for path, it in parts if is_pretrained(it)):
        for label, config in (part.peft_config if is_adapted(part) else {"": part.config}).items():
            for name, value in vars(config).items():
                with contextlib.suppress(TypeError, ValueError):
                    if not name.startswith("_"):
                        yield f"{path}/{label}/{name}", config, name, json.dumps(value)
