"""How soon a trial gives up its slot: to a higher priority, and when it is stuck."""

import json
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from _figures import Effort, Figure

import trialog

_SCRIPT = """
import itertools, json, sys, time, torch, trialog
model = torch.nn.Linear(256, 256)
optimizer = torch.optim.AdamW(model.parameters())
for index in trialog.batches(itertools.count()):
    if index == 0:
        print(json.dumps(time.time()))
    model(torch.randn(32, 256)).square().mean().backward()
    optimizer.step()
    time.sleep(float(sys.argv[1]))
"""
_GRACE = 0.5


def measure(effort: Effort, scratch: Path) -> Iterator[Figure]:
    (code := scratch / "code").mkdir()
    (code / "train.py").write_text(_SCRIPT)

    def config(pause: float) -> trialog.Config:
        values = {"entrypoint": "train.py", "args": [pause], "resources": {"threads": 1}}
        return trialog.Config.from_dict(values, code)

    whole, beyond, late = [], [], []
    with trialog.sync.open_runtime(["cpu"]) as runtime, ThreadPoolExecutor() as pool:
        with runtime.open_trial(scratch / "victim", config(0.01), env={"TENANT": "a"}) as victim:
            pool.submit(victim.run)
            for number in range(effort.rounds):
                _until_training(victim)
                path = scratch / f"urgent-{number}"
                with runtime.open_trial(path, config(0), env={"TENANT": "b"}, priority=1) as urgent:
                    called = time.time()
                    urgent.train(1)
                    first = json.loads(list(urgent.output())[-1].text)
                    saved = [
                        it
                        for it in runtime.read(victim.path).events()
                        if it.type == "CheckpointCommitted"
                    ][-1]
                whole.append(first - called)
                beyond.append(first - saved.time)
            victim.preempt()
        for number in range(effort.rounds):
            with runtime.open_trial(scratch / f"stuck-{number}", config(1e6)) as stuck:
                outcome = pool.submit(stuck.run)
                _until_training(stuck)
                began = time.monotonic()
                stuck.preempt(grace=_GRACE)
                outcome.result()
                late.append(time.monotonic() - began - _GRACE)
    yield Figure("an urgent call to its first batch", whole, "s")
    yield Figure("that, beyond the victim's batch and save", beyond, "s", at_most=0.5)
    yield Figure("a stuck trial's slot is free, after its grace", late, "s", at_most=1)


def _until_training(trial: trialog.sync.Trial) -> None:
    while trial.progress.phase != "training":
        time.sleep(0.01)
    time.sleep(1)
