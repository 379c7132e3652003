"""A worker that is killed for real leaves no trace in the results."""

import pytest

from support import noisy, results, run


@pytest.mark.parametrize("batch_idx", [0, 7, 8, 13, 29])
def test_a_killed_worker_changes_nothing(runtime, undisturbed, tmp_path, batch_idx):
    (tmp_path / f"kill-{batch_idx}").touch()
    state = run(runtime, tmp_path / "trial", noisy({"data.cues": tmp_path}))
    assert (state.status, state.restarts) == ("completed", 1)
    assert results(tmp_path / "trial") == undisturbed
