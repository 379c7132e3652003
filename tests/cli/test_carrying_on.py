"""After a failure: the advice, skipped batches and fixed code, each of which replay repeats."""

import json

import pytest

import trialog
from support import TRIALS, results, run
from support.replays import command, doomed, edit, load_weights, replay, run_doomed


def fail(runtime, project, doom, overrides=None):
    """Run a doomed trial by the CLI. Return its folder, and each advised command by its comment."""
    config, folder = project / "config.json", project / "my trial"
    config.write_text(json.dumps(doomed(project, doom, overrides).to_dict()))
    with pytest.raises(trialog.TrialFailed) as failed:
        command(runtime, f"trialog run {config} --dir '{folder}' --device cpu")
    lines = [line for line in str(failed.value).splitlines() if line.startswith("  trialog ")]
    return folder, {line.rpartition("# ")[2]: line for line in lines}


def test_the_advice_leads_through_a_fix(runtime, tmp_path, capsys):
    folder, advice = fail(runtime, tmp_path, "trial raise")
    edit(tmp_path)
    assert command(runtime, advice["reproduce it"]) == 0
    assert command(runtime, advice["try a fix first"]) == 1
    assert "not reproduced: nothing fails at batch 13" in capsys.readouterr().out
    assert " --device cpu " in advice["go on with the fix"]
    assert command(runtime, advice["go on with the fix"]) == 0
    assert trialog.read(folder).state.steps_completed == 16
    edit(tmp_path, "FIXED = True", "FIXED = False")
    assert replay(runtime, folder, start=8).result == "identical"


def test_the_advice_leads_past_a_loss_that_is_not_finite(runtime, tmp_path, capsys):
    folder, advice = fail(runtime, tmp_path, "data", {"recovery.on_nan": "fail"})
    assert trialog.read(folder).state.failure.batch_idx == 13
    assert command(runtime, advice["reproduce it"]) == 0
    assert "the input of module 0 (Linear), in batch 13" in capsys.readouterr().out
    assert command(runtime, advice["or leave that batch out"]) == 0
    losses = [row["metrics"].get("loss") for row in results(folder)["batch"]]
    assert [index for index, loss in enumerate(losses) if not (loss and loss > 0)] == [13]
    assert replay(runtime, folder, start=8).result == "identical"
    for skipped in ([], [13, 15]):
        with pytest.raises(trialog.ConfigError, match=r"16 batches are done.*trialog fork --at"):
            run(runtime, folder, overrides={"skip_batches": skipped})


def test_a_fork_takes_the_fix_and_leaves_the_failure_to_replay(runtime, tmp_path):
    folder, fork = run_doomed(runtime, tmp_path, "module"), tmp_path / "fork"
    edit(tmp_path)
    runtime.fork(folder, fork, at=8, current_code=True)
    assert run(runtime, fork).validation_metrics["error"] > 0
    assert replay(runtime, fork, start=8).result == "identical"


def test_skipped_batches_are_counted_and_their_updates_move_on(runtime, tmp_path):
    """Updates are due after batches 2, 5, 8 and 11. The loss of batch n has the gradient 2**n."""
    config = {
        "entrypoint": "doomed:Sums",
        "searcher": {"max_length": 12},
        "scheduling_unit": 4,
        "optimizations": {"aggregation_frequency": 3},
        "skip_batches": [1, 5],
    }
    run(runtime, tmp_path, trialog.Config.from_dict(config, TRIALS), until=6)
    run(runtime, tmp_path, overrides={"skip_batches": [1, 5, 9]})
    weight, expected = 0.0, {}
    for window in ([0, 2], [3, 4, 6], [7, 8], [10, 11]):
        expected |= dict.fromkeys(window, weight)
        weight -= sum(2**batch_idx for batch_idx in window) / len(window)
    seen = [row["metrics"].get("weight") for row in results(tmp_path)["batch"]]
    assert seen == pytest.approx([expected.get(batch_idx) for batch_idx in range(12)])
    assert load_weights(runtime, tmp_path, "latest")["weight"].item() == pytest.approx(weight)
    assert replay(runtime, tmp_path).result == "identical"
