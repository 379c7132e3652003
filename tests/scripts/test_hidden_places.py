"""State that a script keeps outside plain variables: in handles, generators and control flow."""

import pytest

from support import run
from support.scripting import same_under, unusable, written

RESTORED = {
    "a file among totals": """
        for epoch in trialog.epochs(range(2)):
            stats = {"file": open(os.devnull, "a"), "total": 0.0}
            for b in trialog.batches(loader):
                stats["total"] += step(model, optimizer, b)
                stats["file"].write("a")
            show(total=stats["total"])
    """,
    "a bar in a new object": """
        from tqdm import tqdm
        class Progress:
            def __init__(self): self.bar, self.total = tqdm(file=open(os.devnull, "w")), 0
        for epoch in trialog.epochs(range(2)):
            progress = Progress()
            for b in trialog.batches(loader):
                progress.total += step(model, optimizer, b)
                progress.bar.update()
            show(total=progress.total, count=progress.bar.n)
    """,
    "a file in memory, and one that is read": """
        import csv, io
        text, source = io.StringIO(), open(__file__)
        writer = csv.writer(text)
        for b in trialog.batches(new_loader(16)):
            writer.writerow([step(model, optimizer, b), source.read(3)])
        show(text=text.getvalue())
    """,
    "a file whose heading the build has read": """
        file = open("parts.py")
        heading = next(file)
        for b in trialog.batches(new_loader(16)): step(model, optimizer, b)
    """,
    "epochs over losses and built models, with a timer": """
        import time
        def timed(items):
            for each in items:
                began = time.time()
                yield each
        for net, loss in trialog.epochs(timed(itertools.product([model], [nn.L1Loss()] * 2))):
            for b in trialog.batches(loader): step(net, optimizer, b)
    """,
    "one call that runs two loops": """
        def train(loader):
            for b in trialog.batches(loader): step(model, optimizer, b)
        for epoch in trialog.epochs(range(1)):
            results = list(map(train, [loader, loader]))
    """,
    "a generator that adds to its own list": """
        def numbers():
            todo = [1]
            for each in todo:
                yield each
                todo += [each + 1] if each < 8 else []
        for number in trialog.batches(numbers()): trialog.log({"number": number})
    """,
    "one mark for all epochs": """
        marked = trialog.batches(loader)
        for epoch in trialog.epochs(range(2)):
            for b in marked: step(model, optimizer, b)
    """,
    "a meter in a function that is called twice": """
        class Meter:
            def __init__(self): self.total, self.count = 0, 0
        def train():
            meter = Meter()
            for b in trialog.batches(loader):
                meter.total += step(model, optimizer, b)
                meter.count += 1
            return meter.total / meter.count
        for epoch in trialog.epochs(range(1)):
            first = train()
            second = train()
            show(first=first, second=second)
    """,
    "a loop that a flag passes over": """
        state = {"is_warm": False}
        for epoch in trialog.epochs(range(1)):
            if not state["is_warm"]:
                for b in trialog.batches(loader): step(model, optimizer, b)
                state["is_warm"] = True
            for b in trialog.batches(loader): step(model, optimizer, (b[0], -b[1]))
    """,
    "a generator that skips and packs batches": """
        def packed(loader):
            kept = []
            for i, (x, y) in enumerate(loader):
                kept += [] if i % 3 == 1 else [(x, y)]
                if len(kept) == 2:
                    yield [torch.cat(each) for each in zip(*kept)]
                    kept = []
        for b in trialog.batches(packed(new_loader(48))): step(model, optimizer, b)
    """,
    "a generator over a dict and a split": """
        tasks = {"first": torch.randn(8, 3), "second": torch.randn(8, 3)}
        def own_batches():
            for name, x in tasks.items():
                for rows in torch.randperm(8).split(2): yield x[rows], x[rows, :1]
        for b in trialog.batches(own_batches()): step(model, optimizer, b)
    """,
    "torchdata's shuffle": """
        from torchdata.stateful_dataloader import StatefulDataLoader
        loader = StatefulDataLoader(Points(6), 2, shuffle=True)
        for epoch in trialog.epochs(range(3)):
            for b in trialog.batches(loader): step(model, optimizer, b)
    """,
    "a stream with a state": """
        from torchdata.stateful_dataloader import StatefulDataLoader
        class Counting(IterableDataset):
            at = 0
            def __iter__(self):
                while self.at < 16:
                    self.at += 1
                    yield noise() + self.at / 9, torch.ones(1)
            def state_dict(self): return {"at": self.at}
            def load_state_dict(self, state): self.at = state["at"]
        for b in trialog.batches(StatefulDataLoader(Counting(), 2)): step(model, optimizer, b)
    """,
    "generators with no seed": """
        built, drawn = np.random.default_rng(), []
        for _ in trialog.batches(range(8)):
            makers = np.random.default_rng, np.random.default_rng, np.random.RandomState
            drawn += [each().random() for each in (*makers, random.Random)] + [built.random()]
        assert len(set(drawn)) == len(drawn)
        show(drawn=drawn)
    """,
    "a new folder for each epoch": """
        for epoch in trialog.epochs(range(2)):
            os.mkdir(trialog.get_context().get_output_dir() / str(epoch))
            for b in trialog.batches(loader): step(model, optimizer, b)
    """,
}
CAUGHT_UP = {
    "comes to another loop": """
        for epoch in trialog.epochs(range(1)):
            if not optimizer.state:
                for b in trialog.batches(new_loader(16)): step(model, optimizer, b)
            else:
                for b in trialog.batches(new_loader(16)): step(model, optimizer, (b[0], -b[1]))
    """,
    "does not hold script.results[0]": """
        from concurrent.futures import ThreadPoolExecutor
        pool, results = ThreadPoolExecutor(1), []
        for b in trialog.batches(new_loader(16)):
            results.append(pool.submit(float, step(model, optimizer, b)))
        show(results=[each.result() for each in results])
    """,
    "the place in the file script.lines": """
        lines = open("parts.py")
        for _ in trialog.batches(range(7)): trialog.log({"length": len(next(lines))})
    """,
    "does not hold script.file": """
        file = None
        for i in trialog.batches(range(8)):
            if i == 2: file = open(os.devnull, "w")
            if file: trialog.log({"written": file.write("a")})
    """,
    "does not hold script.digest": """
        import hashlib
        for epoch in trialog.epochs(range(2)):
            digest = hashlib.sha256()
            for x, _ in trialog.batches(loader): digest.update(x.numpy().tobytes())
            show(digest=digest.hexdigest())
    """,
    "changes an item that its generator may read": """
        def records():
            for _ in range(3):
                yield (record := {})
                show(error=record.get("error"))
        for record in trialog.epochs(records()):
            for b in trialog.batches(loader): step(model, optimizer, b)
            record["error"] = error_of(model)
    """,
    "makes models": """
        def runs():
            for _ in range(2):
                yield (new := new_model())
                show(error=error_of(new))
        for model in trialog.epochs(runs()):
            optimizer = torch.optim.Adam(model.parameters())
            for b in trialog.batches(loader): step(model, optimizer, b)
    """,
    "does not give the same items again": """
        def while_new():
            seen = set()
            while len(seen) < 8:
                yield
                seen.update(losses)
        losses = []
        for _ in trialog.epochs(while_new()):
            for b in trialog.batches(new_loader(4)): losses.append(step(model, optimizer, b))
    """,
    "with tempfile.TemporaryDirectory()": """
        import tempfile
        for epoch in trialog.epochs(range(2)):
            with tempfile.TemporaryDirectory() as folder:
                for i in trialog.batches(range(4)): torch.save(i, f"{folder}/{i}")
                show(files=len(os.listdir(folder)))
    """,
}


def at_five(_):
    return ["preempt@batch=5"]


def at_each(count):
    return [f"preempt@batch={it}" for it in range(1, count)]


PLACES = pytest.mark.parametrize("faults", [at_five, pytest.param(at_each, marks=pytest.mark.slow)])


@PLACES
@pytest.mark.parametrize("name", RESTORED)
def test_it_is_restored(runtime, tmp_path, caplog, name, faults):
    same_under(runtime, tmp_path, written(tmp_path / "code", RESTORED[name]), faults)
    assert unusable(tmp_path / "shaken") == []
    assert [each.message for each in caplog.records if "never fired" not in each.message] == []


@PLACES
@pytest.mark.parametrize("reason", CAUGHT_UP)
def test_or_else_the_trial_catches_up_and_says_why(runtime, tmp_path, reason, faults):
    same_under(runtime, tmp_path, written(tmp_path / "code", CAUGHT_UP[reason]), faults)
    assert any(reason in each for each in unusable(tmp_path / "shaken"))


def test_a_kill_loses_no_line_from_before_the_checkpoint(runtime, tmp_path):
    source = """
        file = open("lines", "a")
        for i in trialog.batches(range(6)): print(i, file=file)
        file.close()
    """
    settings = written(tmp_path / "code", source, min_checkpoint_period=3)
    with runtime.open_trial(tmp_path / "trial", settings, faults=["kill-worker@batch=3"]) as trial:
        trial.train(3)
        trial.checkpoint()
        assert trial.run().status == "completed"
    assert (tmp_path / "code" / "lines").read_text().split() == list("012345")


def test_an_edited_loop_is_still_the_same_one(runtime, tmp_path):
    source = """
        for epoch in trialog.epochs(range(2)):
            for b in trialog.batches(loader): step(model, optimizer, b)
    """
    run(runtime, tmp_path / "a", written(tmp_path / "code", source), faults=["preempt@batch=5"])
    edited = written(tmp_path / "code", source.replace("(loader)", "(iter(loader))"))
    assert run(runtime, tmp_path / "a", edited).steps_completed == 8
    assert unusable(tmp_path / "a") == []
