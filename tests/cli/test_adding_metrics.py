"""A replay with the current code gives metrics that the run did not log. `diff` compares code."""

import json
import shutil

import pytest

import trialog
from support import TRIALS, noisy, run, scripting
from support.embedding import contents
from support.replays import command, replay


def curious(folder, asks, overrides=None):
    folder.mkdir(exist_ok=True)
    shutil.copy(TRIALS / "noisy.py", folder)
    source = (TRIALS / "researched.py").read_text().replace("ASKS = False", f"ASKS = {asks}")
    (folder / "researched.py").write_text(source)
    return noisy({"entrypoint": "researched:Curious"} | (overrides or {}), folder)


def logged(folder, kind, name, among):
    rows = trialog.read(folder).metrics(kind)
    found = {row["steps_completed"] - 1: row["metrics"].get(name) for row in rows}
    return {at: value for at, value in found.items() if at in among and value is not None}


def added(rows, kind, name):
    rows = (row for row in rows if row["kind"] == kind and name in row["metrics"])
    return {row["batch_idx"]: row["metrics"][name] for row in rows}


@pytest.mark.parametrize("ranks", [1, 2])
def test_added_metrics_are_those_of_a_run_that_logged_them(runtime, tmp_path, capsys, ranks):
    size = {"resources.slots_per_trial": ranks, "checkpoint_storage.save_trial_latest": 9}
    old, new, code = tmp_path / "old", tmp_path / "new", tmp_path / "code"
    scripting.run_through(runtime, old, curious(code, False, size), ["preempt@batch=13"])
    run(runtime, new, curious(code, True, size))
    before = contents(old)
    assert command(runtime, f"trialog replay {old} --current-code --from 10 --to 26 --json") == 0
    outcome, among = json.loads(capsys.readouterr().out), range(10, 26)
    rows = outcome["added"]
    assert (outcome["result"], len(added(rows, "batch", "norm"))) == ("identical", 16)
    assert added(rows, "batch", "norm") == logged(new, "batch", "norm", among)
    lacking = [each for each in among if each % 5]
    assert added(rows, "batch", "sparse") == logged(new, "batch", "sparse", lacking)
    assert added(rows, "training", "gathered") == logged(new, "training", "gathered", among) != {}
    assert added(rows, "validation", "size") == logged(new, "validation", "size", among) != {}
    assert contents(old) == before


def test_added_metrics_are_printed_and_old_ones_are_still_checked(runtime, tmp_path, capsys):
    run(runtime, tmp_path / "a", curious(tmp_path / "code", False), 4)
    curious(tmp_path / "code", True)
    assert replay(runtime, tmp_path / "a").added == []
    assert command(runtime, f"trialog replay {tmp_path}/a --current-code") == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].split() == ["batch_idx", "norm", "sparse"]
    assert [len(line.split()) for line in lines[2:6]] == [2, 3, 3, 3]
    assert lines[-1].startswith("identical")
    source = (file := tmp_path / "code" / "researched.py").read_text()
    for old, new in (("2 * loss", "3 * loss"), ('found = {"loss": loss}', "found = {}")):
        file.write_text(source.replace(old, new))
        outcome = replay(runtime, tmp_path / "a", current_code=True)
        assert (outcome.result, outcome.batch_idx, outcome.added) == ("diverged", 0, [])


def test_a_script_gets_new_metrics_and_new_validations(runtime, tmp_path):
    source = """
    for epoch in trialog.epochs(range(4)):
        for batch in trialog.batches(loader):
            step(model, optimizer, batch)
            #norm = model[0].weight.grad.norm()
            #trialog.log({"norm": norm})
            #trialog.log_validation({"inside": norm})
        #trialog.log_validation({"before": model[0].bias.sum()})
        trialog.log_validation({"error": error_of(model)})
        #trialog.log_validation({"after": model[0].bias.max()})
    #trialog.log_validation({"last": model[0].bias.min()})
    """
    keys = {"min_checkpoint_period": 6, "checkpoint_storage.save_trial_latest": 9}
    run(runtime, tmp_path / "old", scripting.written(tmp_path / "code", source, **keys))
    edited = scripting.written(tmp_path / "code", source.replace("#", ""), **keys)
    run(runtime, new := tmp_path / "new", edited)
    for start in (0, 7):
        outcome = replay(runtime, tmp_path / "old", current_code=True, start=start)
        assert (outcome.result, outcome.start) == ("identical", start and 6)
        assert added(outcome.added, "batch", "norm") == logged(
            new, "batch", "norm", range(start, 16)
        )
        expected = {}
        for row in trialog.read(new).metrics():
            if (at := row["steps_completed"] - 1) >= start and "error" not in row["metrics"]:
                expected.setdefault(at, {}).update(row["metrics"])
        rows = [each for each in outcome.added if each["kind"] == "validation"]
        assert {each["batch_idx"]: each["metrics"] for each in rows} == expected


def test_diff_compares_the_code_and_config_that_trained_each_batch(runtime, tmp_path, capsys):
    a, b, c, code = (tmp_path / name for name in ("a", "b", "c", "code"))
    run(runtime, a, curious(code, False), 4)
    run(runtime, a, curious(code, True), 8, current_code=True)
    run(runtime, b, curious(code, True), 8)
    assert command(runtime, f"trialog diff {a} {b}") == 1
    assert "code:\n  as it trained batch 0\n  researched.py\n" in capsys.readouterr().out
    runtime.fork(b, c, 2, overrides={"hyperparameters.global_batch_size": 2})
    run(runtime, c, until=4)
    runtime.fork(c, tmp_path / "d", overrides={"hyperparameters.global_batch_size": 4})
    command(runtime, f"trialog diff {b} {tmp_path}/d")
    assert (
        "size: 4 -> 2 (at batch 2; it is now the same)\ncode: the same" in capsys.readouterr().out
    )


def test_a_replay_runs_on_until_an_old_value_can_confirm_the_new_ones(runtime, tmp_path):
    source = """
    for index, batch in trialog.batches(enumerate(loader)):
        (loss := loss_of(model, batch)).backward()
        #trialog.log({"norm": nn.utils.clip_grad_norm_(model.parameters(), LIMIT)})
        optimizer.step()
        trialog.log({"loss": loss} if index == 2 else {})
    """
    run(runtime, tmp_path / "a", scripting.written(tmp_path / "code", source))
    for limit, result, rows in (("1e9", "identical", 1), ("1e-9", "diverged", 0)):
        scripting.written(tmp_path / "code", source.replace("#", "").replace("LIMIT", limit))
        outcome = replay(runtime, tmp_path / "a", current_code=True, end=1)
        assert (outcome.result, outcome.end, len(outcome.added)) == (result, 3, rows)


def test_a_metric_that_was_adopted_inside_a_step_is_no_divergence(runtime, tmp_path):
    run(runtime, tmp_path / "a", curious(tmp_path / "code", False), faults=["preempt@batch=6"])
    run(runtime, tmp_path / "a", curious(tmp_path / "code", True), 12, current_code=True)
    assert replay(runtime, tmp_path / "a", current_code=True).result == "identical"
