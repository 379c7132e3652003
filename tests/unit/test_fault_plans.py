"""Fault specs, and plans drawn from a seed."""

import pytest

from support import cli
from trialog import ConfigError
from trialog._core.faults import POINTS, Fault, as_plan
from trialog.testing import FaultPlan

SPECS = {
    "kill-worker@batch=0": Fault("kill-worker", "batch", 0),
    "hang@restore=2,times=3": Fault("hang", "restore", 2, times=3),
    "raise@validation=1,times=2,rank=1": Fault("raise", "validation", 1, rank=1, times=2),
    " drop-message @ message = 7 ": Fault("drop-message", "message", 7),
}
REFUSED = {
    "": "not in the form",
    "kill-worker": "not in the form",
    "kill-worker@batch": "not in the form",
    "kill-worker@batch=-1": "not in the form",
    "kill-worker@batch=1.5": "not in the form",
    "kill-worker@batch=\N{ARABIC-INDIC DIGIT THREE}": "not in the form",
    "kill-worker@batch=" + "9" * 5000: "not in the form",
    "kill-worker@batch=1,after=2": "not in the form",
    "kill-worker@batch=1 hang@batch=2": "not in the form",
    None: "not in the form",
    "explode@batch=1": "unknown action",
    "kill-worker@epoch=1": "does not go with",
    "corrupt-checkpoint@batch=1": "does not go with",
    "kill-worker@batch=1,times=2,times=3": "twice",
    "kill-worker@batch=1,times=0": "starts from 1",
    "kill-worker@checkpoint=0": "starts from 1",
}


@pytest.mark.parametrize("spec", SPECS)
def test_a_spec_is_read_and_written_back(spec):
    plan = FaultPlan.parse([spec])
    assert list(plan) == [SPECS[spec]]
    assert FaultPlan.parse(str(plan)) == plan


def test_a_spec_that_is_given_twice_fires_twice():
    plan = FaultPlan.parse(["hang@batch=1", "hang@batch=2", "hang@batch=1,times=2"])
    assert str(plan) == "hang@batch=1,times=3 hang@batch=2"


@pytest.mark.parametrize("spec", REFUSED, ids=lambda spec: ascii(spec)[:50])
def test_a_bad_spec_is_refused_with_the_valid_forms(spec):
    with pytest.raises(ConfigError, match=REFUSED[spec]) as refusal:
        FaultPlan.parse([spec])
    message = str(refusal.value)
    assert all(word in message for action in POINTS for word in (action, *POINTS[action]))
    assert len(message) < 1000


def test_faults_must_be_a_plan_or_specs():
    with pytest.raises(ConfigError, match="Give a FaultPlan"):
        as_plan(7)


def test_the_command_refuses_a_bad_spec_before_it_makes_a_folder(tmp_path):
    (tmp_path / "a.yaml").write_text("{entrypoint: 'a:B', searcher: {max_length: 1}}")
    refusal = cli("run", "a.yaml", "--fault", "hang@step=1", cwd=tmp_path, code=2)
    assert "ACTION@POINT=N" in refusal.stderr
    assert not (tmp_path / "runs").exists()


def test_a_seed_means_the_same_plan_for_good():
    assert str(FaultPlan.random(7)).split() == [
        "duplicate-message@message=9",
        "duplicate-message@message=11",
        "corrupt-checkpoint@checkpoint=3",
        "preempt@checkpoint=2",
    ]


def test_random_plans_are_valid_and_have_every_form_but_a_hang():
    plans = [FaultPlan.random(seed, batches=9) for seed in range(1000)]
    assert all(FaultPlan.parse(str(plan).split()) == plan for plan in plans)
    assert {len(plan) for plan in plans} == {1, 2, 3, 4}
    faults = [fault for plan in plans for fault in plan]
    assert {fault.number for fault in faults if fault.point == "batch"} == set(range(9))
    assert {(fault.action, fault.point) for fault in faults} == {
        (action, point) for action in POINTS.keys() - {"hang"} for point in POINTS[action]
    }


def test_a_random_plan_keeps_to_the_actions_given():
    plans = [FaultPlan.random(seed, actions=["hang", "raise"]) for seed in range(20)]
    assert {fault.action for plan in plans for fault in plan} == {"hang", "raise"}


@pytest.mark.parametrize(
    "options", [{"batches": 0}, {"batches": 2.0}, {"actions": []}, {"actions": ["explode"]}]
)
def test_a_random_plan_needs_batches_and_known_actions(options):
    with pytest.raises(ConfigError, match="A random plan needs"):
        FaultPlan.random(0, **options)
