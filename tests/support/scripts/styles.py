"""A loop in each style that a script may have. The first argument names the one to run."""

import collections
import copy
import io
import itertools
import random
import sys

import numpy as np
import torch
from parts import Points, Stream, build, error_of, loss_of, new_loader, new_model, noise, show, step
from torch.utils import data
from tqdm import tqdm

import trialog
from trialog import metrics


def one_loader():
    model, optimizer, _ = build()
    for batch in trialog.batches(new_loader(12)):
        step(model, optimizer, batch)


def break_and_continue():
    model, optimizer, loader = build()
    seen, stale = [], 0
    for epoch in trialog.epochs(itertools.count(1)):
        for i, batch in trialog.batches(enumerate(loader, 10)):
            if i == 11:
                continue
            seen.append((epoch, i, step(model, optimizer, batch)))
            if i == 12 and epoch == 2:
                break
        else:
            stale += 1
        trialog.log_validation({"error": error_of(model)})
        if stale == 2:
            break
    show(seen=seen, stale=stale)


def break_before_batches():
    model, optimizer, loader = build()
    steps = 0
    for epoch in trialog.epochs(range(9)):
        if steps >= 6:
            break
        metrics.log_scalar("epoch", epoch)
        trialog.log({"first of": epoch})
        trialog.log_validation({"error": error_of(model)})
        for batch in trialog.batches(loader):
            step(model, optimizer, batch)
            steps += 1
    show(steps=steps)


def accumulation_and_amp():
    model, optimizer, loader = build()
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
    count = 0
    for _ in trialog.epochs(range(2)):
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
            for batch in trialog.batches(loader):
                scaler.scale(loss := loss_of(model, batch)).backward()
                trialog.log({"loss": loss, "scale": scaler.get_scale()})
                if (count := count + 1) % 3 == 0:
                    scaler.step(optimizer)
                    scaler.update()
                    optimizer.zero_grad()
        trialog.log_validation({"error": error_of(model)})


def several_optimizers():
    nets = {"first": new_model(), "second": new_model()}
    optimizers = [torch.optim.Adam(each.parameters()) for each in nets.values()]
    average = copy.deepcopy(nets["first"])
    for a, b in trialog.batches(zip(new_loader(12), new_loader(20), strict=False)):
        step(nets["first"], optimizers[0], a)
        step(nets["second"], optimizers[1], b)
        for kept, new in zip(average.parameters(), nets["first"].parameters(), strict=True):
            kept.data.lerp_(new.data, 0.3)


def no_optimizer():
    weight = torch.randn(3, requires_grad=True)
    for _ in trialog.batches(range(6)):
        (loss := (weight * noise() - 1).pow(2).sum()).backward()
        with torch.no_grad():
            weight -= weight.grad
        trialog.log({"loss": loss})


def fetched_ahead():
    model, optimizer, loader = build(count=16)
    source = iter(loader)
    batch = next(source)
    for _ in trialog.batches(range(6)):
        step(model, optimizer, batch)
        batch = next(source)


def restarted_by_hand():
    model, optimizer, loader = build(count=6)
    source = iter(loader)
    for _ in trialog.batches(range(8)):
        try:
            batch = next(source)
        except StopIteration:
            source = iter(loader)
            batch = next(source)
        step(model, optimizer, batch)


def forever(loader):
    for lap in itertools.count():
        for i, (x, y) in enumerate(loader):
            yield x + lap + i, y


def endless_generator():
    model, optimizer, loader = build(count=6)
    source = forever(loader)
    for _ in trialog.batches(range(8)):
        step(model, optimizer, next(source))


def endless_generator_in_the_loop():
    def cycle():
        while True:
            yield from loader

    model, optimizer, loader = build(count=6)
    for i, batch in trialog.batches(enumerate(cycle())):
        step(model, optimizer, batch)
        if i == 7:
            break


def own_batches():
    def batches_of(x, rng):
        order = rng.permutation(len(x))
        for first in range(0, len(x), 2):
            yield x[order[first : first + 2]], torch.ones(2, 1)

    model, optimizer, _ = build()
    x = torch.randn(6, 3)
    for epoch in trialog.epochs(range(2)):
        for batch in trialog.batches(batches_of(x, np.random.default_rng(epoch))):
            step(model, optimizer, batch)
    for_later = x.sum()
    show(x=for_later)


def replay_buffer():
    model, optimizer, _ = build()
    buffer, rng = collections.deque(maxlen=4), np.random.default_rng(3)
    for episode in trialog.epochs(range(3)):
        state = noise()
        for t in trialog.batches(itertools.count()):
            state = state * 0.5 + rng.random()
            buffer.append(state)
            x = torch.stack(random.sample(buffer, min(2, len(buffer))))
            step(model, optimizer, (x, x.sum(1, keepdim=True)))
            if t > episode:
                break


def built_anew():
    model, points = new_model(), Points()
    for epoch in trialog.epochs(range(3)):
        with torch.no_grad():
            labels = model(points.x)
        loader = data.DataLoader(data.TensorDataset(points.x, labels + 1), epoch + 2, shuffle=True)
        optimizer = torch.optim.Adam(model.parameters(), 0.1 / (epoch + 1))
        for batch in trialog.batches(loader):
            step(model, optimizer, batch)


def train_once(model, optimizer, loader):
    losses = []
    for batch in trialog.batches(bar := tqdm(loader, file=io.StringIO())):
        losses.append(step(model, optimizer, batch))
        bar.set_postfix(loss=losses[-1])
    return sum(losses) / len(losses)


def warm_up(model, optimizer):
    scores = []
    for _ in trialog.batches(range(2)):
        scores.append(step(model, optimizer, (torch.ones(1, 3), torch.ones(1, 1))))
    return sum(scores) / len(scores)


def two_loops():
    model, optimizer, loader = build(count=4)
    history = collections.defaultdict(list)
    for _ in trialog.epochs(range(2)):
        first = warm_up(model, optimizer)
        history["second"].append(train_once(model, optimizer, loader) + first)
    show(history=history)


def one_fold(indices, points):
    model = new_model()
    optimizer = torch.optim.Adam(model.parameters())
    loader = data.DataLoader(data.Subset(points, indices), 2, shuffle=True)
    for _ in trialog.epochs(range(2)):
        train_once(model, optimizer, loader)
        trialog.log_validation({"error": error_of(model)})
    return error_of(model)


def folds():
    def splits():
        order = np.random.permutation(8)
        yield from (order[:4], order[4:])

    points, scores = Points(), []
    for indices in trialog.epochs(splits()):
        scores.append(one_fold(indices, points))
    show(scores=scores)


def closures():
    def epoch():
        count = 0

        def closure():
            nonlocal count
            count += 1
            optimizer.zero_grad()
            (loss := (model(batch[0]) - batch[1]).pow(2).mean()).backward()
            return loss

        for batch in trialog.batches(loader):
            trialog.log({"loss": optimizer.step(closure), "count": count})

    model, _, loader = build(count=6)
    optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=2)
    for _ in trialog.epochs(range(2)):
        epoch()


class Trainer:
    def __init__(self):
        self.model, self.optimizer, self.loader = build()
        self.steps = 0

    def fit(self):
        for self.epoch in trialog.epochs(range(2)):
            self.bar = tqdm(self.loader, file=io.StringIO())
            for batch in trialog.batches(self.bar):
                self.steps += step(self.model, self.optimizer, batch)
                self.bar.set_description("training")
        show(steps=self.steps)


def in_a_class():
    Trainer().fit()


def meters():
    model, optimizer, loader = build()
    for _ in trialog.epochs(range(2)):
        with metrics.aggregate() as of_epoch, metrics.aggregate("all"):
            for batch in trialog.batches(loader):
                metrics.log_scalar("mean", step(model, optimizer, batch))
        show(epoch=of_epoch.get_smoothed_values(), all=metrics.get_smoothed_values("all"))


def loader_processes():
    model, optimizer, loader = build(num_workers=2)
    for _ in trialog.epochs(range(2)):
        for batch in trialog.batches(loader):
            step(model, optimizer, batch)
            loader.dataset.scale *= 0.9  # The processes see this only in the next epoch.


def samplers():
    class Endless(data.Sampler):
        rng = None

        def __iter__(self):
            while True:
                yield self.rng.randrange(8)

    model, optimizer, _ = build()
    weighted = data.WeightedRandomSampler(torch.ones(8), 6, generator=torch.Generator())
    endless = Endless()
    endless.rng = random.Random(1)
    loaders = [new_loader(shuffle=False, sampler=each) for each in (weighted, endless)]
    source = iter(loaders[1])
    for _ in trialog.epochs(range(2)):
        for batch in trialog.batches(loaders[0]):
            weighted.weights[0] += step(model, optimizer, batch)
            step(model, optimizer, next(source))


def stream():
    model, optimizer, _ = build()
    loader = data.DataLoader(Stream(), 2)
    for _ in trialog.epochs(range(2)):
        for batch in trialog.batches(loader):
            step(model, optimizer, batch)
        trialog.log_validation({"error": error_of(model)})


def unfreezing():
    """The first lines of epoch 1 fail if they run twice."""
    model, _, loader = build()
    optimizer = torch.optim.Adam(model[3].parameters())
    for epoch in trialog.epochs(range(3)):
        if epoch == 1:
            optimizer.add_param_group({"params": model[0].parameters()})
        for batch in trialog.batches(loader):
            step(model, optimizer, batch)


def pending_graph():
    model, optimizer, loader = build(count=12)
    total = 0
    for i, batch in trialog.batches(enumerate(loader, 1)):
        total = total + loss_of(model, batch)
        if i % 3 == 0:
            total.backward()
            optimizer.step()
            total = 0


def unsavable():
    def numbers():
        for each in tuple(torch.randn(9, 1).tolist()):
            yield each[0]

    model, optimizer, loader = build(count=12)
    source = numbers()
    for batch in trialog.batches(loader):
        trialog.log({"number": next(source) + step(model, optimizer, batch)})


if __name__ == "__main__":
    globals()[sys.argv[1]]()
