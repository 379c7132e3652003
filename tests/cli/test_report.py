"""`trialog report`: what is gathered from a log, and the page that is made of it."""

import math
import os
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from attrs import evolve
from hypothesis import given
from hypothesis import strategies as st

from support import cli
from support.histories import HOSTILE, Written, contents
from support.paper import failure
from trialog._cli.page.render import detail_for, render
from trialog._inspect.curve import Curve
from trialog._inspect.history import trial_folder
from trialog._inspect.summary import TrialSummary
from trialog_wire import events


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self._texts = [], [], []
        self.feed(html)
        self.text = " ".join("".join(self._texts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self._texts.append(data)


def page_of(*folders):
    return render([TrialSummary(trial_folder(each), detail_for(len(folders))) for each in folders])


@given(st.lists(st.lists(st.floats() | st.none() | st.text(max_size=1), max_size=40), max_size=8))
def test_thinning_keeps_every_extreme_and_every_value_that_is_not_finite(steps):
    curve, values = Curve(most_buckets=4), []
    for step in steps:
        curve.extend(len(values), step)
        values += step
    numbers = {at: value for at, value in enumerate(values) if isinstance(value, float)}
    broken = [at for at, value in numbers.items() if not math.isfinite(value)]
    assert len(curve.buckets) <= 4
    assert curve.first_not_finite == min(broken, default=None)
    assert sum(each.count + each.not_finite for each in curve.buckets) == len(numbers)
    for bucket in curve.buckets:
        inside = [value for at, value in numbers.items() if bucket.first <= at <= bucket.last]
        finite = list(filter(math.isfinite, inside))
        assert bucket.not_finite == len(inside) - len(finite)
        assert bucket.low == min(finite, default=math.inf)
        assert bucket.high == max(finite, default=-math.inf)


def test_each_second_goes_to_one_activity(tmp_path):
    trial = Written()  # Each event takes a second, so the comments count events.
    trial.do("T4 V C")  # 1 to start; 3 issues and 3 answers; 1 to commit.
    trial.issue(step := trial.next("T4"))
    trial.log(events.WorkerLost(failure("exit")))
    trial.start_worker()
    trial.log(events.WorkloadRepeated(step, True))
    trial.suspend(step, 2)
    trial.log(events.TrialHalted("preempted"))
    trial.log(events.TrialResumed())
    trial.log(events.TrialOpened(1, "/", "."))
    trial.answer(step)
    survey = TrialSummary(trial_folder(trial.save(tmp_path)), 100)
    seconds = {"training": 3, "validating": 1, "saving": 2, "recovering": 3, "waiting": 10}
    assert survey.timeline.seconds == seconds
    assert sum(seconds.values()) == len(trial.events) - 1
    assert survey.timeline.counts == {"checkpoint": 1, "restart": 2, "preemption": 1, "failure": 0}
    assert [each.first for each in survey.training.by_name["loss"].buckets] == list(range(8))
    assert survey.state.status == "interrupted"


def test_a_long_history_makes_a_small_page_that_shows_its_spike_and_its_nan(tmp_path):
    trial = Written()
    for step in range(1000):
        losses = [1.0] * 100
        losses[37] = {413: math.nan, 700: 1e6}.get(step, 1.0)
        trial.step({"loss": losses}).do("V C" if step % 100 == 0 else "")
        trial.log(events.WorkerLost(failure("exit")))
    html = page_of(trial.save(tmp_path))
    assert len(html) < 600_000
    text = Page(html).text
    assert "Not finite, first at batch 41337" in text
    assert "1e+06" in text
    assert "more, which trialog log tells" in text


@pytest.mark.parametrize("trials", [1, 2])
def test_whatever_a_trial_says_stays_text_and_the_page_fetches_nothing(tmp_path, trials):
    folders = []
    for number in range(trials):
        values = {"hyperparameters": {HOSTILE: f"{number}{HOSTILE}"}, "searcher.metric": HOSTILE}
        trial = Written(values).step({HOSTILE: [1e308, -1e308, math.inf], "note": [HOSTILE] * 3})
        trial.validate({HOSTILE: math.nan}).validate({HOSTILE: 5e-324})
        cause = failure(batch_idx=3, type=HOSTILE, message=HOSTILE + "\ud800")
        cause = evolve(cause, traceback=f"</pre>{HOSTILE}", sample_indices=[HOSTILE])
        trial.fail(trial.next("T1"), cause)
        trial.log(events.TrialHalted("failed", cause))
        folders.append(trial.save(tmp_path / f'{number}"><script>'))
    html = page_of(*folders)
    page = Page(html)
    assert "</pre><script>alert(1)</script>" in page.text
    assert "\\x1b[2J\\u202e$\\frac$ {{ 7 * 7 }}" in page.text
    assert html.replace("\n", "").isprintable()
    assert not {"script", "img", "link", "iframe"} & set(page.tags)
    assert not [name for name, _ in page.attributes if name.startswith("on") or name == "src"]
    assert all(value[0] == "#" for name, value in page.attributes if name.endswith("href"))


def test_a_sweep_is_ranked_without_torch_and_without_what_cannot_be_read(tmp_path):
    sweep = tmp_path / "sweep"
    sweep.mkdir()
    for name, metric in (("worse", 0.9), ("better", 0.2)):
        Written({"hyperparameters.lr": metric}).do("T2").validate({"m": metric}).save(sweep / name)
    Written().save(sweep / "new")
    (sweep / "journal.log").touch()
    before, out = contents(sweep), tmp_path / "out" / "sweep.html"
    profiled = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    result = cli("report", *sweep.iterdir(), sweep / "gone", "-o", out, env=profiled, code=2)
    assert "gone: it does not exist" in result.stderr
    text = Page(out.read_text()).text
    assert "3 trials" in text
    assert text.index("better") < text.index("worse") < text.index("new")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "matplotlib" in imported
    assert "torch" not in imported
    assert contents(sweep) == before


def test_a_missing_extra_is_named(tmp_path):
    script = "import sys; sys.modules['jinja2'] = None; from trialog._cli import main; main()"
    command = [sys.executable, "-c", script, "report", Written().save(tmp_path), "-o", "out.html"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 2
    assert "needs jinja2" in result.stderr
    assert "pip install '.[report]'" in result.stderr


def test_a_report_is_never_written_over_a_log(tmp_path):
    before = contents(Written().save(tmp_path))
    assert ".html" in cli("report", tmp_path, "-o", tmp_path / "events.log", code=2).stderr
    assert contents(tmp_path) == before
