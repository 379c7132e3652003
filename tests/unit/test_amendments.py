import re
from math import nan

import pytest

from support.paper import PaperTrial, settings, spell
from trialog import ConfigError
from trialog._core.config.amendments import changes, check_amendment
from trialog_wire import events

HARMLESS = {
    "name": "renamed",
    "searcher.max_length": {"epochs": 9},
    "scheduling_unit": 3,
    "min_validation_period": {"records": 80},
    "min_checkpoint_period": 7,
    "checkpoint_policy": "all",
    "checkpoint_storage.save_trial_latest": 9,
    "max_restarts": 0,
    "recovery.hang_timeout": 5,
}
DECISIVE = {
    "entrypoint": "other:Trial",
    "hyperparameters.global_batch_size": 8,
    "hyperparameters.name": "new",
    "data.path": "b.csv",
    "records_per_epoch": 40,
    "optimizations.aggregation_frequency": 2,
    "resources.slots_per_trial": 2,
    "reproducibility.experiment_seed": 1,
    "searcher.metric": "other",
    "searcher.smaller_is_better": False,
}


def test_lengths_periods_retention_and_recovery_may_change_at_any_time():
    state, new = PaperTrial().do("T5 V").state, settings(HARMLESS)
    check_amendment(state, new)
    assert len(changes(state.settings, new)) >= len(HARMLESS)


@pytest.mark.parametrize("key", DECISIVE)
def test_what_results_depend_on_may_change_only_before_the_first_batch(key):
    trial, new = PaperTrial().do("V"), settings({key: DECISIVE[key]})
    check_amendment(trial.state, new)
    with pytest.raises(ConfigError, match=rf"^{re.escape(key)} was .* 5 batches.*trialog fork"):
        check_amendment(trial.do("T5").state, new)


def test_the_searcher_metric_may_change_until_it_has_been_used():
    trial, new = PaperTrial().do("T5"), settings({"searcher.metric": "other"})
    check_amendment(trial.state, new)
    with pytest.raises(ConfigError, match=r"searcher\.metric was 'm'"):
        check_amendment(trial.do("V").state, new)


def test_max_length_cannot_fall_below_the_end_of_a_step_that_was_begun():
    trial = PaperTrial()
    trial.suspend(trial.next("T10"), 3)
    check_amendment(trial.state, settings({"searcher.max_length": 10}))
    with pytest.raises(ConfigError, match=r"max_length is 9 batches.*batch 10\. Raise it"):
        check_amendment(trial.state, settings({"searcher.max_length": 9}))


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        (nan, nan, []),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}, []),
        ((1, 2), [1, 2], []),
        (1, 1.0, ["data.x"]),
        (1, True, ["data.x"]),
        ({"a": {1: 1}}, {"a": {1: 2}}, ["data.x.a.1"]),
        ({"a": None}, {}, ["data.x.a"]),
    ],
)
def test_a_change_is_one_that_the_trial_could_see(old, new, changed):
    assert list(changes(settings({"data.x": old}), settings({"data.x": new}))) == changed


def test_a_completed_trial_goes_on_under_a_longer_length_and_new_periods():
    trial = PaperTrial({"searcher.max_length": 5})
    trial.run(5)
    trial.log(events.TrialHalted(status="completed"))
    trial.amend({"name": "renamed"})
    assert trial.state.status == "completed"
    trial.amend({"searcher.max_length": 10, "min_validation_period": 3})
    assert trial.state.status == "paused"
    trial.run(10)
    assert spell(trial.issued) == "T5 C V T3 V C T2 C V"


def test_new_code_has_its_loader_measured_again():
    trial = PaperTrial().do("T5")
    trial.amend({"scheduling_unit": 3})
    assert trial.state.shape is not None
    trial.amend(code="beef" * 4)
    assert trial.state.shape is None
