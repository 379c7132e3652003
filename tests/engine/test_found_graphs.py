"""Random graphs of objects are changed, and restored into a fresh build of the same graph."""

import collections
import dataclasses
import functools
import random

import numpy as np
import pytest
import torch

from support.driving import Driver
from support.trials.unlisted import Small


class Plain:
    pass


class Slotted:
    __slots__ = ("a", "b", "c")


@dataclasses.dataclass(eq=False)
class Record:
    a: object = None
    b: object = None


class Shouting(dict):
    def __setitem__(self, key, value):
        raise AssertionError("a restore must not run this")


class Tagged(torch.Tensor):
    pass


class Pair(collections.namedtuple("Pair", "left right")):
    __slots__ = ()


def put(mapping, key, value):
    base = collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict
    base.__setitem__(mapping, key, value)


class World:
    """Makes and changes objects as a seed says."""

    def __init__(self, seed, known):
        self.chance, self.known = random.Random(seed), known

    def value(self):
        chance = self.chance
        if self.known and chance.random() < 0.35:
            return chance.choice(self.known)
        if chance.random() < 0.3:
            return chance.choice([None, 0, 1, True, 1.0, 0.0, -0.0, float("nan"), "a", 2**80])
        made = chance.choice([self.holder, self.holder, self.numbers, self.view])()
        self.known.append(made)
        return made

    def holder(self):
        chance, others = self.chance, self.known or [None]
        pair = chance.choice(others), chance.choice(others)
        makers = [Plain, Slotted, Record, dict, list, set, collections.OrderedDict]
        makers += [lambda: collections.deque(maxlen=3), lambda: pair, lambda: Pair(*pair)]
        return chance.choice([*makers, self.shouting])()

    def shouting(self):
        # Pickle would fill a new one through its own method, so only a build makes these.
        return Shouting() if self.is_building else {}

    def numbers(self):
        size = self.chance.choice([0, 6, 6, 2400])
        array = np.random.default_rng(self.chance.getrandbits(32)).random(size)
        tensor = torch.tensor(array, dtype=self.chance.choice([torch.float32, torch.bfloat16]))
        return self.chance.choice([array, tensor, tensor.as_subclass(Tagged)])

    def view(self):
        bases = [
            each for each in self.known if is_numbers(each) and each.ndim == 1 and len(each) > 3
        ]
        if not bases:
            return self.numbers()
        base = self.chance.choice(bases)
        views = [base[1:], base[::2], base[:4].reshape(2, 2).T]
        if type(base) is torch.Tensor and base.dtype is not torch.bfloat16:
            views.append(base.numpy())
        return self.chance.choice(views)

    def change(self, times):
        chance = self.chance
        for _ in range(times):
            target, key = chance.choice(self.known), chance.choice("abc")
            if is_numbers(target) and (chance.random() < 0.7 or not torch.is_tensor(target)):
                target[...] = chance.random()
            elif isinstance(target, set):
                target ^= {key}
            elif isinstance(target, list | collections.deque):
                self.change_items(target)
            elif isinstance(target, dict) and (type(target) is dict or chance.random() < 0.7):
                target.pop(key, None)
                if chance.random() < 0.8:
                    put(target, key, self.value())
            elif type(target) in (Plain, Slotted, Record, Shouting, Tagged, torch.Tensor):
                if hasattr(target, key) and type(target) is not Record and chance.random() < 0.3:
                    delattr(target, key)
                else:
                    setattr(target, key, self.value())

    def change_items(self, items):
        how = self.chance.random() if items else 0
        if how < 0.5:
            items.append(self.value())
        elif how < 0.7:
            items[self.chance.randrange(len(items))] = self.value()
        elif how < 0.85:
            items.reverse()
        else:
            items.pop()


def is_numbers(value):
    return isinstance(value, torch.Tensor | np.ndarray)


def describe(root):
    """All values and identities under `root`, and for each tensor or array those that it views."""
    numbers, queue, lines = {id(root): 0}, [root], []

    def refer(value):
        if value is None or isinstance(value, int | float | str):
            return repr(value)
        if isinstance(value, tuple):
            return type(value).__name__, [refer(each) for each in value]
        if id(value) not in numbers:
            numbers[id(value)] = len(queue)
            queue.append(value)
        return numbers[id(value)]

    for each in queue:
        line = [type(each).__name__]
        if is_numbers(each):
            line += [str(each.dtype), tuple(each.shape), each.tolist()]
        elif isinstance(each, dict):
            line += [(key, refer(value)) for key, value in each.items()]
        elif isinstance(each, list | collections.deque | set):
            line += [refer(it) for it in (sorted(each) if isinstance(each, set) else each)]
        lines.append(
            line + [(name, refer(getattr(each, name))) for name in "abc" if hasattr(each, name)]
        )
    return lines


def play(trial, seed):
    """Change the trial's graph, knowing only the objects that can be reached in it."""
    reachable, queue = {}, [trial.root]
    for each in queue:
        if id(each) not in reachable and not isinstance(each, int | float | str | None):
            reachable[id(each)] = each
            queue += each.values() if isinstance(each, dict) else ()
            queue += each if isinstance(each, list | collections.deque | tuple) else ()
            queue += [getattr(each, name, None) for name in "abc"]
    world = World(seed, [each for each in reachable.values() if not isinstance(each, tuple)])
    world.is_building = False
    world.change(25)


def graph_trial(seed):
    class Graph(Small):
        def build(self):
            world = World(seed, [])
            world.is_building = True
            self.root = [world.holder(), *(world.value() for _ in range(8))]
            world.known.append(self.root)
            world.change(40)

    return Graph


def check(seed, folder):
    calm, restored = (Driver(graph_trial(seed), folder) for _ in range(2))
    for turn in range(3):
        # Views show in the next turn, where a write to one must reach the others.
        for each in (calm, restored):
            play(each.trial, f"{seed} {turn}")
        restored.restore()
        assert describe(restored.trial.root) == describe(calm.trial.root), f"seed {seed}"


@pytest.mark.parametrize(
    "seeds",
    [range(20), *(pytest.param(range(n, n + 200), marks=pytest.mark.slow) for n in (20, 220))],
    ids=str,
)
def test_values_and_identities_come_back(seeds, tmp_path, caplog):
    list(map(functools.partial(check, folder=tmp_path), seeds))
    assert caplog.messages == []
