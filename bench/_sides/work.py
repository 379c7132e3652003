"""What all sides share and, when run as a script, the bare loop."""

import contextlib
import itertools
import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

import nets
import torch


def read_job():
    return SimpleNamespace(**json.loads(Path("job.json").read_text()))


def stamper(job):
    descriptor = os.open(Path(job.folder, "stamps"), os.O_WRONLY | os.O_APPEND)
    if job.takes_turns:
        baton = os.open(Path(job.folder, "baton"), os.O_RDONLY | os.O_NONBLOCK)
        os.set_blocking(baton, True)

    def note(batches):
        os.write(descriptor, f"{os.getpid()} {batches} {time.monotonic()}\n".encode())

    def stamp(batches):
        if batches % job.stamp_every == 0 or batches == 1:
            wait_for_device(job)
            note(batches)
            if job.takes_turns:
                os.read(baton, 1)
                note(batches)

    return stamp


def wait_for_device(job):
    if job.device != "cpu":
        torch.cuda.synchronize()


class Loop:
    """The training loop in plain PyTorch, which both the bare loop and Ray Tune run."""

    def __init__(self, job):
        torch.set_num_threads(1)
        self.job = job
        self.model = nets.build_model(job).to(job.device)
        self.optimizer = nets.build_optimizer(job, self.model)
        self.batches = itertools.chain.from_iterable(itertools.repeat(nets.build_loader(job)))
        self.stamp = stamper(job)
        self.done = 0
        self.saved_at = time.monotonic()

    def train(self, count):
        job, model, optimizer = self.job, self.model, self.optimizer
        casting = contextlib.nullcontext()
        if job.net == "transformer":
            casting = torch.autocast(job.device, torch.bfloat16)
        for batch in itertools.islice(self.batches, count):
            if job.device != "cpu":
                batch = [part.to(job.device, non_blocking=True) for part in batch]
            with casting:
                loss = nets.loss_of(model, batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            self.done += 1
            self.stamp(self.done)
        return loss

    def save_is_due(self):
        return 0 < self.job.save_seconds <= time.monotonic() - self.saved_at

    def save(self, path):
        partial = path.with_suffix(".partial")
        torch.save((self.model.state_dict(), self.optimizer.state_dict(), self.done), partial)
        partial.replace(path)
        self.saved_at = time.monotonic()

    def load(self, path):
        model, optimizer, self.done = torch.load(path)
        self.model.load_state_dict(model)
        self.optimizer.load_state_dict(optimizer)


def _bare_loop(job):
    if job.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)
        torch.utils.deterministic.fill_uninitialized_memory = False
    torch.backends.cudnn.benchmark = not job.deterministic
    loop, checkpoint = Loop(job), Path("state.pt")
    if checkpoint.exists():
        loop.load(checkpoint)
    while loop.done < job.batches:
        loop.train(job.step if job.save_seconds else job.batches)
        if loop.save_is_due():
            loop.save(checkpoint)


if __name__ == "__main__":
    _bare_loop(read_job())
