"""The syntax of a path into a trial's state, such as `trial.layers[0].cache`."""

import json
import re
from typing import Final

ROOTS = (
    "trial",
    "callbacks",
    "models",
    "optimizers",
    "schedulers",
    "train_loader",
    "validation_loader",
    "globals",
    "config",
    "torch",
    "script",
    "locals",
)
ANY: Final = ...
"""The step `*`, which stands for any one attribute, key or index."""
Step = object

_STEP = re.compile(r"""\.(\*|\w+)|\[(\*|-?\d+)]|\[("(?:[^"\\]|\\.)*")]|\['([^']*)']""")


def parse_path(text: str) -> list[Step]:
    """The steps of a path. Raises `ValueError` if it is not one."""
    steps: list[Step] = []
    rest, at = f".{text.strip()}", 0
    while found := _STEP.match(rest, at):
        plain, quoted, at = found[1] or found[2], found[3], found.end()
        steps.append(ANY if plain == "*" else plain or (json.loads(quoted) if quoted else found[4]))
    if at < len(rest) or len(steps) < 2 or steps[0] not in ROOTS:
        raise ValueError(
            f"must hold paths such as trial.cache or trial.layers[0].cache, not {text!r:.60}. "
            f"A path begins with one of {', '.join(ROOTS)}"
        )
    return steps


def write_step(step: Step) -> str:
    """One step, as `parse_path` reads it."""
    if step is ANY or isinstance(step, int):
        return "[*]" if step is ANY else f"[{step}]"
    return f".{step}" if re.fullmatch(r"\w+", str(step)) else f"[{json.dumps(step)}]"
