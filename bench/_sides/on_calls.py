"""A job driven from trio: its trials one after another, with a call for each step."""

import json
from pathlib import Path

import trio

import trialog


async def main(job):
    async with trialog.open_runtime([job["device"]]) as runtime:
        for number in range(job["trials"]):
            async with runtime.open_trial(f"runs/{number}", "config.json") as trial:
                for _ in range(job["batches"] // job["step"]):
                    await trial.train(job["step"])


trio.run(main, json.loads(Path("job.json").read_text()))
