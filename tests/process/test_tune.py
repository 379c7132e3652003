"""`trialog.tune` under the real Tuner. Starting Ray is slow, so one sweep shows it all."""

import importlib
import json
import sys

import pytest

import trialog
from support import events, loopback_ray


@pytest.mark.slow
def test_asha_stops_pauses_and_restores_trials_and_moves_on_from_out_of_memory(
    tmp_path, undisturbed
):
    # Tune's TensorBoard logger would import torch.
    quick = {"TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1"}
    ran = loopback_ray.python("-m", "support.tune_sweep", tmp_path, env=quick)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    told = json.loads((tmp_path / "told.json").read_text())
    assert (told["best"], told["errors"]) == ({"lr": 0.01}, [])
    good, too_big, slow = told["trials"]

    assert [(each["steps_completed"], each["error"]) for each in good["reports"]] == [
        (row["steps_completed"], row["metrics"]["error"]) for row in undisturbed["validation"]
    ]
    assert [each["iterations_since_restore"] for each in good["reports"]] == [1, 1, 2]
    assert good["checkpoints"] == 3
    assert trialog.read(good["checkpoint"]).state.digest == undisturbed["digest"]
    assert not events(good["checkpoint"], "TrialForked")

    assert [each["status"] for each in too_big["reports"]] == ["out_of_memory"]
    state = trialog.read(too_big["checkpoint"]).state
    assert (state.status, state.hyperparameters["too_big_at"]) == ("out_of_memory", 1)

    (report,) = slow["reports"]
    assert (report["steps_completed"], report["status"], report["done"]) == (12, "paused", True)
    assert report["pid"] == good["reports"][0]["pid"], "the actor is reused"


def test_without_ray_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, "trialog.tune", raising=False)  # Another test imports it.
    with pytest.raises(ImportError, match=r"pip install 'trialog\[ray\]'"):
        importlib.import_module("trialog.tune")


def test_ray_cannot_be_started_from_the_tests_own_process():
    with pytest.raises(RuntimeError, match=r"loopback_ray\.python"):
        loopback_ray.node_options()
