"""Prints, as JSON, the milliseconds for which each plain way to save a job's state blocks."""

import json
import time
import warnings

import nets
import torch
import work
from torch.distributed.checkpoint import async_save


def main(job):
    warnings.simplefilter("ignore")  # async_save warns that there is no process group.
    torch.set_num_threads(1)
    state = nets.build_model(job).to(job.device).state_dict()
    buffers = [
        torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
        for tensor in state.values()
    ]

    def copy(_):
        for buffer, tensor in zip(buffers, state.values(), strict=True):
            buffer.copy_(tensor, non_blocking=True)

    savers = {
        "plain copy": copy,
        "torch.save": lambda name: torch.save(state, f"{name}.pt"),
        "async_save": lambda name: async_save(state, checkpoint_id=name, no_dist=True),
    }
    blocked = {}
    for way, save in savers.items():
        for name in ("warm-up", "timed"):
            work.wait_for_device(job)
            began = time.monotonic()
            pending = save(name)
            work.wait_for_device(job)
            blocked[way] = 1000 * (time.monotonic() - began)
            if pending:
                pending.result()
    print(json.dumps(blocked))


main(work.read_job())
