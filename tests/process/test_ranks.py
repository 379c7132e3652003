"""What several ranks compute together."""

import pytest

import trialog
from support import events, noisy, results, run


def ranked(name, ranks, batches, overrides=None):
    settings = {
        "entrypoint": f"ranked:{name}",
        "resources.slots_per_trial": ranks,
        "searcher.metric": None,
        "searcher.max_length": batches,
        "min_validation_period": 0,
        "min_checkpoint_period": 0,
    }
    return noisy(settings | (overrides or {}))


def rows(folder, kind="batch"):
    return [row["metrics"] for row in trialog.read(folder).metrics(kind)]


def column(folder, name, kind="batch"):
    return [row.get(name) for row in rows(folder, kind)]


@pytest.fixture(scope="module")
def telling(runtime, tmp_path_factory):
    """Three ranks, and ten batches of two samples to share, so that an epoch is one step."""
    folder = tmp_path_factory.mktemp("telling")
    overrides = {"optimizations.aggregation_frequency": 2, "min_validation_period": 4}
    run(runtime, folder, ranked("Telling", 3, 100, overrides))
    return folder


def test_each_sample_comes_once_an_epoch_bar_the_padding_of_the_last_round(telling):
    first, second = column(telling, "seen", "training")
    for batches in (first, second):
        assert sorted(sample for batch in batches[:10] for sample in batch) == list(range(20))
        assert batches[10:] == batches[:2]
    assert first != second


def test_gradients_are_averaged_only_on_updates(telling):
    assert column(telling, "grads") == [[0, 3, 6], [6, 6, 6]] * 4


def test_ranks_start_from_the_first_ones_weights(telling):
    assert column(telling, "weights")[0] == [1, 1, 1]


def test_a_training_metric_is_the_mean_of_the_ranks_that_give_it(telling):
    assert {(row["rank"], row["last"]) for row in rows(telling)} == {(1, 7)}


def test_uneven_and_empty_validation_shards_are_merged_without_padding(telling):
    metrics = rows(telling, "validation")[0]
    assert (metrics["few/mean"], metrics["more/mean"]) == (1, 3)
    assert metrics["few/seen"] == [[0, 1], [2]]
    assert metrics["more/seen"] == [[0, 1], [2, 3], [4, 5], [6]]
    assert (metrics["few/totals"], metrics["more/totals"]) == ([1, 2, 0], [7, 5, 9])


def test_a_callback_may_be_on_the_first_rank_alone(telling):
    assert column(telling, "listeners", "training") == [1, 1]
    assert column(telling, "listeners", "validation") == [1]


def test_one_ranks_request_stops_all_after_the_step(telling):
    state = trialog.read(telling).state
    assert (state.status, state.steps_completed, state.last_ckpt) == ("stopped", 8, 8)


def test_ranks_on_one_machine_listen_only_on_loopback(telling):
    assert rows(telling, "validation")[0]["more/network"] == "lo 127.0.0.1"


def test_two_ranks_match_one_with_unused_and_sparse_gradients_in_a_gan(runtime, tmp_path):
    one, two = tmp_path / "one", tmp_path / "two"
    run(runtime, one, ranked("Awkward", 1, 12))
    run(runtime, two, ranked("Awkward", 2, 12))
    assert column(two, "alike") == [True] * 12
    assert column(two, "loss") == pytest.approx(column(one, "loss"), abs=1e-5)
    assert column(two, "weights")[-1] == pytest.approx(column(one, "weights")[-1], abs=1e-5)


def test_an_overflow_or_a_missing_backward_on_one_rank_keeps_both_in_step(runtime, tmp_path):
    run(runtime, tmp_path, ranked("Overflowing", 2, 5))
    weights_and_scales = [-1, 8], [-1, 4], [-1, 2], [-3, 2], [-3.5, 2]
    assert column(tmp_path, "state") == [[each, each] for each in weights_and_scales]
    assert column(tmp_path, "skipped_updates", "training") == [2, 0]


@pytest.mark.parametrize(
    ("stream", "samples", "epochs"),
    [
        (True, [[0, 1], [2, 3]] * 3, [0, 0, 1, 1, 2, 2]),
        (False, [[0, 1], [2, 3], [4, 1], [0, 3], [2, 1], [4, 3]], [0, 0, 0, 1, 1, 1]),
    ],
    ids=["a stream ends with the shortest", "an indexed shard goes round"],
)
def test_a_trials_own_uneven_shards_resume_in_place(runtime, tmp_path, stream, samples, epochs):
    config = ranked("Uneven", 2, 6, {"data.stream": stream, "min_checkpoint_period": 3})
    with runtime.open_trial(tmp_path, config) as trial:
        trial.run(3)
        trial.pause()
        trial.run()
    assert (column(tmp_path, "samples"), column(tmp_path, "epoch")) == (samples, epochs)


def test_three_ranks_are_exact_under_kills_and_a_preemption_inside_a_window(runtime, tmp_path):
    overrides = {
        "hyperparameters.global_batch_size": 12,
        "optimizations.aggregation_frequency": 3,
        "min_checkpoint_period": 4,
        "min_validation_period": 8,
        "recovery.checkpoint_interval": 600,  # A slow machine would suspend more steps.
    }
    config, calm, shaken = ranked("Wide", 3, 15, overrides), tmp_path / "calm", tmp_path / "shaken"
    run(runtime, calm, config)
    faults = ["kill-worker@batch=5,rank=2", "preempt@batch=10", "kill-worker@batch=14"]
    assert run(runtime, shaken, config, faults=faults).status == "preempted"
    assert run(runtime, shaken, faults=faults).status == "completed"
    assert results(shaken) == results(calm)
    assert column(calm, "alike") == [None, None, True] * 5
    assert [event.failure.rank for event in events(shaken, "WorkerLost")] == [2, 0]
    assert [event.response.batches_done for event in events(shaken, "WorkloadSuspended")] == [2]
