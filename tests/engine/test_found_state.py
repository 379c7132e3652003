"""State that nobody lists: a restore before every batch must change no result."""

import collections
import copy
import multiprocessing
import queue
import random
import threading
import time
import types
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn.utils import parametrizations, prune

from support.driving import Driver, same_when_restored
from support.trials.unlisted import Counts, Small, Tally
from trialog import pytorch
from trialog._errors import InvalidTrial

EACH_UPDATE = pytorch.LRScheduler.StepMode.STEP_EVERY_OPTIMIZER_STEP
EXACT = [Counts]
OUTSIDE = types.ModuleType("outside")


def exact(trial_class):
    EXACT.append(trial_class)
    return trial_class


@exact
class UnwrappedParts(Small):
    """A critic with its own optimizer, a scheduler, a scaler and an averaged model."""

    def build(self):
        self.critic = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
        self.second = torch.optim.RMSprop(list(set(self.critic.parameters())), 0.01, momentum=0.5)
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.7)
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        self.average = torch.optim.swa_utils.AveragedModel(self.net)

    def train_batch(self, batch, epoch_idx, batch_idx):
        score = self.critic(batch[0]).pow(3).mean()
        self.scaler.scale(score).backward()
        if batch_idx % 2:
            self.scaler.step(self.second)
            self.scaler.update()
            self.second.zero_grad()
        metrics = super().train_batch(batch, epoch_idx, batch_idx)
        self.schedule.step()
        self.average.update_parameters(self.net)
        average = self.average.module[0].weight.sum()
        return metrics | {"score": score, "average": average, "scale": self.scaler.get_scale()}


@exact
class Measures(Small):
    def build(self):
        self.net.mean = torchmetrics.MeanMetric()
        self.scores = torchmetrics.MetricCollection(
            [torchmetrics.classification.BinaryF1Score(), torchmetrics.classification.BinaryAUROC()]
        )

    def error(self, batch):
        return (self.net[:4](batch[0]) - batch[1]).square().mean()

    def factor(self, batch, batch_idx):
        self.net.mean.update(batch[0].sum())
        self.scores.update(torch.rand(4), torch.tensor([0, 1, 1, 0]))
        if batch_idx == 2:
            self.late = torchmetrics.MaxMetric()
        late = self.late(batch[0].sum()) + self.late.compute() if batch_idx >= 2 else 0
        return float(self.net.mean.compute() + sum(self.scores.compute().values()) + late)


@exact
class OwnGenerators(Small):
    def build(self):
        self.of_numpy, self.legacy = np.random.default_rng(1), np.random.RandomState(2)
        self.of_python, self.of_torch = random.Random(3), torch.Generator().manual_seed(4)

    def factor(self, batch, batch_idx):
        if batch_idx == 1:
            self.late = np.random.default_rng(5), torch.Generator().manual_seed(6), np.random
        draws = [self.of_numpy.random(), self.legacy.randn(), self.of_python.gauss(0, 1)]
        if batch_idx > 1:
            draws += [self.late[0].random(), torch.rand((), generator=self.late[1])]
        return float(sum(draws) + torch.rand((), generator=self.of_torch))


@exact
class Iterators(Small):
    def build(self):
        self.numbers = iter(range(1, 100))
        self.both = (self.numbers, iter([2.0, 3.0] * 50))

    def factor(self, batch, batch_idx):
        return 1 / (next(self.numbers) + next(self.both[0]) * next(self.both[1]))


@exact
class OneFlatTensor(Small):
    """The parameters and their gradients are views of one tensor each."""

    def optimize(self):
        self.flat = nn.Parameter(torch.randn(sum(p.numel() for p in self.net.parameters())) / 3)
        self.flat.grad, offset = torch.zeros_like(self.flat), 0
        for each in self.net.parameters():
            part = slice(offset, offset := offset + each.numel())
            each.data = self.flat.data[part].view_as(each)
            each.grad = self.flat.grad[part].view_as(each)
        return torch.optim.Adagrad([self.flat], 0.05)

    def train_batch(self, batch, epoch_idx, batch_idx):
        (loss := self.error(batch)).backward()
        if batch_idx % 2:
            self.optimizer.step()
            self.flat.grad.zero_()
        return loss


@exact
class HoldsOptimizerParts(Small):
    def optimize(self):
        self.rate = torch.tensor(0.02)
        return torch.optim.Adam(self.net.parameters(), self.rate)

    def build(self):
        self.group = self.optimizer.param_groups[0]

    def factor(self, batch, batch_idx):
        self.rate.mul_(0.9)
        self.group["eps"] = 0.1 / (1 + batch_idx)
        if batch_idx == 2:
            self.moments = self.optimizer.state[self.net[0].bias]
            self.moment = self.optimizer.state[self.net[2].bias]["exp_avg"]
        if batch_idx > 2:
            self.moments["exp_avg"] = self.moments["exp_avg"] * 0.5
            self.moment.mul_(2)
        return 1.0


@exact
class ByAddress(Small):
    def build(self):
        self.by_id = {id(p): p.detach().clone() for p in self.net.parameters()}
        self.by_tensor, self.late = {p: torch.zeros_like(p) for p in set(self.net.parameters())}, {}

    def factor(self, batch, batch_idx):
        for each in self.net.parameters():
            self.by_id[id(each)].lerp_(each.detach(), 0.5)
            self.by_tensor[each] = self.by_tensor[each] + each.detach()
            self.late[id(each)] = self.late.get(id(each), 0) + 1
        bias = self.net[2].bias
        return float(self.by_id[id(bias)].sum() + self.by_tensor[bias].sum() / self.late[id(bias)])


@exact
class Grows(Small):
    """Thaws a layer into a new group, swaps its head, and gains a teacher."""

    def optimize(self):
        return torch.optim.AdamW(self.net[2].parameters(), 0.02)

    def factor(self, batch, batch_idx):
        if batch_idx == 2:
            self.optimizer.add_param_group({"params": self.net[0].parameters(), "lr": 0.1})
        if batch_idx == 4:
            self.net[3] = self.head = nn.Sequential(nn.Linear(5, 4), nn.Dropout(0.5))
            self.optimizer.add_param_group({"params": self.head.parameters()})
            self.group = self.optimizer.param_groups[-1]
        if batch_idx == 6:
            self.teacher = copy.deepcopy(self.net).eval()
            self.head[1].eval()
        if batch_idx > 6:
            self.group["lr"] *= 0.5
            return float((self.teacher(batch[0]).sum() + self.head[0].bias.sum()).detach())
        return 1.0


@exact
class WrapsLate(Small):
    def factor(self, batch, batch_idx):
        if batch_idx == 2:
            self.extra = self.context.wrap_model(nn.Linear(3, 1), "extra")
            self.second = self.context.wrap_optimizer(torch.optim.Adam(self.extra.parameters()))
            decay = torch.optim.lr_scheduler.LambdaLR(self.second, lambda step: 50 / (1 + step))
            self.context.wrap_lr_scheduler(decay, EACH_UPDATE)
        if batch_idx < 2:
            return 1.0
        self.context.backward(score := self.extra(batch[0]).square().mean())
        self.context.step_optimizer(self.second)
        return score.item()


@exact
class Reshaped(Small):
    """Is pruned, parametrized, tied and widened on the way."""

    def optimize(self):
        return torch.optim.SGD(self.net.parameters(), 0.05)

    def factor(self, batch, batch_idx):
        if batch_idx == 1:
            prune.l1_unstructured(self.net[0], "weight", 0.4)
        if batch_idx == 3:
            parametrizations.spectral_norm(self.net[2])
        if batch_idx == 5:
            self.net[2].bias = self.net[0].bias
        if batch_idx == 7:
            for each in self.net[3].parameters():
                each.data = torch.cat([each.data, each.data / 2])
        if batch_idx == 9:
            prune.remove(self.net[0], "weight")
        return 1.0


@exact
class ResizesBuffer(Small):
    def build(self):
        self.net.register_buffer("seen", torch.zeros(1))

    def factor(self, batch, batch_idx):
        self.net.seen.resize_(batch_idx + 2)[batch_idx:] = batch_idx
        return 1 + float(self.net.seen.sum())


@exact
class Lazy(Small):
    def network(self):
        return nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.Linear(4, 1))


@exact
class HooksOnFirstUse(Small):
    def build(self):
        self.handles = []

    def factor(self, batch, batch_idx):
        if not self.handles:
            calls = [0]

            def scale(module, inputs, output):
                calls[0] += 1
                return output * (1 + 1 / calls[0])

            self.handles.append(self.net[0].register_forward_hook(scale))
            self.handles.append(self.net[2].weight.register_hook(lambda grad: grad * calls[0]))
        if batch_idx == 4:
            self.net[0].register_forward_hook(lambda module, inputs, output: output + 0.1)
        if batch_idx == 7:
            for each in self.handles:
                each.remove()
        return 1.0


@exact
class SchedulerInScheduler(Small):
    class Delayed(torch.optim.lr_scheduler.LRScheduler):
        def __init__(self, optimizer, inner):
            self.inner = inner
            super().__init__(optimizer)

        def get_lr(self):
            if self.last_epoch > 2:
                self.inner.step()
            return self.inner.get_last_lr()

    def build(self):
        self.inner = torch.optim.lr_scheduler.LinearLR(self.optimizer, 0.2, total_iters=20)
        self.context.wrap_lr_scheduler(self.Delayed(self.optimizer, self.inner), EACH_UPDATE)

    def factor(self, batch, batch_idx):
        return 1 + self.inner.last_epoch


@exact
class LoadExtends(Small):
    def build(self):
        self.history, self.count = [], 0

    def factor(self, batch, batch_idx):
        self.history.append(batch_idx)
        self.count += 1
        return 1 / (len(self.history) + self.count)

    def state_dict(self):
        return {"history": self.history}

    def load_state_dict(self, state):
        self.history.extend(state["history"])


@exact
class LoadReplacesShared(Small):
    """Its `load_state_dict` rebinds a dict, a tensor and an object that others hold too."""

    def build(self):
        self.stats, self.sums, self.tally = {"n": 0}, torch.zeros(4), Tally()
        self.others = [self.stats, self.sums[:2], self.tally]
        self.best = None

    def factor(self, batch, batch_idx):
        if batch_idx == 1:
            self.best = torch.ones(2)
            self.others.append(self.best)
        self.stats["n"] += 1
        self.sums += 1
        self.tally.total += 0.5
        if self.best is not None:
            self.best *= 2
        stats, sums, tally, *best = self.others
        return 1 / float(stats["n"] + sums[0] + tally.total + sum(it[0] for it in best))

    def state_dict(self):
        return {name: getattr(self, name) for name in ("stats", "sums", "tally", "best")}

    def load_state_dict(self, state):
        vars(self).update(state)


@exact
class StartStepsForward(Small):
    def build(self):
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda n: 1 / (1 + n))

    def on_training_start(self):
        for _ in range(self.context.get_initial_batch()):
            self.schedule.step()

    def train_batch(self, batch, epoch_idx, batch_idx):
        metrics = super().train_batch(batch, epoch_idx, batch_idx)
        self.schedule.step()
        return metrics


@exact
class StartMakesState(Small):
    """`on_training_start` sets a count, copies the model and registers a hook."""

    def on_training_start(self):
        self.count, self.target = 0, copy.deepcopy(self.net).eval()
        self.handle = self.net[0].register_forward_hook(lambda module, inputs, output: output * 2)

    def factor(self, batch, batch_idx):
        self.count += 1
        if batch_idx == 8:
            self.handle.remove()
            self.target.load_state_dict(self.net.state_dict())
        return float(self.target(batch[0]).sum().detach()) / self.count


@exact
class LoadRegistersHook(Small):
    def build(self):
        self.is_hooked = False

    def hook(self):
        self.is_hooked = True
        self.net[0].register_forward_hook(lambda module, inputs, output: output * 2)

    def factor(self, batch, batch_idx):
        if batch_idx == 2:
            self.hook()
        return 1.0

    def state_dict(self):
        return {"is_hooked": self.is_hooked}

    def load_state_dict(self, state):
        if state["is_hooked"]:
            self.hook()


@exact
class KeepsItsLosses(Small):
    def build(self):
        self.total, self.in_place = 0, torch.zeros(())

    def train_batch(self, batch, epoch_idx, batch_idx):
        metrics = super().train_batch(batch, epoch_idx, batch_idx)
        self.total = self.total + metrics["loss"]
        self.in_place += metrics["loss"]
        return metrics | {"total": self.total, "in place": self.in_place.clone()}


@exact
class ChangesItsHyperparameters(Small):
    def factor(self, batch, batch_idx):
        hparams = self.context.get_hparams()
        hparams["scale"] = hparams.get("scale", 1.0) * 0.9
        return hparams["scale"]


@exact
class LibraryContainers(Small):
    def build(self):
        self.queue, self.shared = queue.Queue(), multiprocessing.Value("d", 1.0)
        self.weak, self.rng = weakref.WeakKeyDictionary(), np.random.default_rng(0)

    def factor(self, batch, batch_idx):
        self.queue.put(batch_idx)
        self.shared.value *= 0.9
        self.weak[self.net] = self.weak.get(self.net, 0) + 1
        oldest = self.queue.get() if batch_idx % 2 else 0
        return self.rng.spawn(1)[0].random() + self.shared.value + oldest / self.weak[self.net]


@exact
class Scalars(Small):
    """Keeps a list of scalars, of which the first is changed through another tensor."""

    def build(self):
        self.kept = []

    def factor(self, batch, batch_idx):
        self.kept += [batch[0].sum(), batch[2].sum(), batch[0].sum().bfloat16()]
        if batch_idx == 0:
            self.alias = self.kept[0].detach()
        self.alias += 1
        return 1 / float(sum(self.kept))


@exact
class LooksAhead(Small):
    class Lookahead(torch.optim.Optimizer):
        """Its `state_dict` leaves its own state out."""

        def __init__(self, inner):
            self.inner, self.param_groups, self.defaults = inner, inner.param_groups, {}
            self.state = collections.defaultdict(dict)

        def state_dict(self):
            return self.inner.state_dict()

        def load_state_dict(self, state):
            self.inner.load_state_dict(state)
            self.param_groups = self.inner.param_groups

        def step(self):
            self.inner.step()
            for each in self.param_groups[0]["params"]:
                slow = self.state[each].setdefault("slow", each.data.clone())
                each.data.copy_(slow.lerp_(each.data, 0.5))

    def optimize(self):
        return self.Lookahead(super().optimize())


@exact
class WindowInOptimizer(Small):
    def factor(self, batch, batch_idx):
        state = self.optimizer.state[self.net[0].bias] if batch_idx else {}
        state.setdefault("recent", collections.deque(maxlen=2)).append(batch_idx)
        return 1 + sum(state["recent"])


@exact
class SharesMilestones(Small):
    def build(self):
        schedulers, self.milestones = torch.optim.lr_scheduler, [100]
        phases = [schedulers.ConstantLR(self.optimizer), schedulers.StepLR(self.optimizer, 1, 0.5)]
        both = schedulers.SequentialLR(self.optimizer, phases, self.milestones)
        self.context.wrap_lr_scheduler(both, EACH_UPDATE)

    def factor(self, batch, batch_idx):
        if batch_idx in (2, 4):
            self.milestones[0] = 11 - batch_idx
        return 1.0


@exact
class LoadRewinds(Small):
    """Its `load_state_dict` sets a place to the value that it was built with."""

    def build(self):
        self.wanted = self.reached = 0
        OUTSIDE.reached = 0

    def factor(self, batch, batch_idx):
        self.wanted += 1
        OUTSIDE.reached += self.wanted - self.reached
        self.reached = self.wanted
        return 1 + OUTSIDE.reached

    def state_dict(self):
        return {"wanted": self.wanted}

    def load_state_dict(self, state):
        self.wanted, self.reached = state["wanted"], 0


@exact
class LoadAsksForHook(LoadRegistersHook):
    def factor(self, batch, batch_idx):
        if not self.is_hooked:
            self.hook()
        return 1.0

    def load_state_dict(self, state):
        self.is_hooked = False


@exact
class StartMeasures(Small):
    def on_training_start(self):
        self.norm, self.count = self.net[0].weight.norm().item(), 0
        self.wall, self.ticks = time.time(), time.time_ns()

    def factor(self, batch, batch_idx):
        self.count += 1
        return self.norm / self.count


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@pytest.mark.parametrize("trial_class", EXACT, ids=lambda each: each.__name__)
def test_a_restore_before_every_batch_changes_nothing_and_needs_no_notice(
    trial_class, tmp_path, caplog
):
    restored = same_when_restored(trial_class, tmp_path, 11)
    assert not restored.engine.snapshot().has_live_graph
    assert caplog.messages == []


def test_a_plateau_cuts_the_rate_of_an_optimizer_that_was_wrapped_late(tmp_path):
    class Cuts(WrapsLate):
        def build_callbacks(self):
            return {"cut": pytorch.ReduceLROnPlateau(0.5, patience=1, metric="error")}

    driver = Driver(Cuts, tmp_path)
    driver.train(3)
    rate = driver.trial.second.param_groups[0]["lr"]
    for _ in range(2):
        driver.validate()
    assert driver.trial.second.param_groups[0]["lr"] == rate / 2


def test_with_finding_off_only_what_is_listed_comes_back(tmp_path):
    driver = Driver(LoadExtends, tmp_path, state={"find": False})
    driver.train(3)
    driver.restore()
    assert (driver.trial.history, driver.trial.count) == ([0, 1, 2], 0)


def test_a_trial_of_scheme_1_finds_nothing(tmp_path):
    driver = Driver(Counts, tmp_path, scheme=1)
    driver.train(3)
    driver.restore()
    assert driver.trial.count == 0


def test_what_the_author_restores_wins(tmp_path):
    class Rounds(Counts):
        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = state["count"] + 100

    driver = Driver(Rounds, tmp_path)
    driver.train(3)
    driver.restore()
    assert (driver.trial.count, list(driver.trial.window)) == (103, [0, 1, 2])


def test_a_state_dict_may_hold_any_object_that_pickles(tmp_path):
    class Reads(Small):
        def build(self):
            self.tally, self.found = Tally(), None

        def factor(self, batch, batch_idx):
            self.tally.total += 1
            return 1.0

        def state_dict(self):
            return {
                "tally": self.tally,
                "net": self.net,
                "keys": {Path("a"): {Path("b")}},
                "huge": 3**2000,
            }

        def load_state_dict(self, state):
            assert state["keys"] == {Path("a"): {Path("b")}}
            self.found = state["tally"].total, state["net"] is self.net, state["huge"] == 3**2000

    driver = Driver(Reads, tmp_path)
    driver.train(2)
    driver.restore()
    assert driver.trial.found == (2.0, True, True)
    driver.trial.tally = threading.Thread()
    with pytest.raises(InvalidTrial, match=r"Cannot save trial\['tally'\]: .* of type Thread"):
        driver.restore()


def test_what_belongs_to_a_worker_stays_its_own(tmp_path, caplog):
    class Timed(Small):
        def build(self):
            self.built_at = time.monotonic_ns()

        def on_training_start(self):
            self.first_batch, self.thread = self.context.get_initial_batch(), threading.Thread()
            self.started_at = time.monotonic()

        def factor(self, batch, batch_idx):
            self.last_batch = batch_idx
            return 1.0

    driver = Driver(Timed, tmp_path)
    for first_batch in (2, 4):
        driver.train(2)
        before = time.monotonic_ns()
        driver.restore()
        assert before < driver.trial.built_at < driver.trial.started_at * 1e9
        assert (driver.trial.first_batch, driver.trial.last_batch) == (first_batch, first_batch - 1)
    assert caplog.messages == []


def test_a_start_hook_that_counts_from_its_first_batch_keeps_all_that_it_sets(tmp_path, caplog):
    class Offset(Small):
        def build(self):
            self.first = self.since = 0

        def on_training_start(self):
            self.first, self.since = self.context.get_initial_batch(), 0

        def factor(self, batch, batch_idx):
            self.since += 1
            return 1 / (self.first + self.since)

    same_when_restored(Offset, tmp_path, 4)
    assert "sets trial.first differently in each worker" in caplog.messages[0]
    assert "does not restore trial.since." in caplog.messages[0]


def test_a_fork_builds_a_buffer_anew_unless_training_has_changed_it(tmp_path, caplog):
    class Buffers(Small):
        def build(self):
            for name in ("fixed", "moving"):
                self.net.register_buffer(name, torch.tensor(self.context.get_hparam("value")))

        def factor(self, batch, batch_idx):
            self.net.moving += 1
            return 1.0

    driver = Driver(Buffers, tmp_path, hyperparameters={"value": 1.0})
    driver.train(2)
    driver.restore(hyperparameters={"value": 7.0})
    assert (driver.trial.net.fixed, driver.trial.net.moving) == (7, 3)
    assert [each.partition(" takes")[0] for each in caplog.messages] == ["The buffer fixed"]
