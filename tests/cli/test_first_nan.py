"""`replay --first-nan` names the place in which a value first stops being finite."""

import pytest

from support.replays import SAMPLES, edit, replay, run_doomed


@pytest.mark.parametrize(
    ("doom", "place"),
    [
        ("module", "the output of module 1 (Root), in batch 13"),
        ("gradient", "the gradient of 0.bias, in batch 12"),
        ("data", "the input of module 0 (Linear), in batch 13"),
        ("trial", "the computing of the loss, after module 3 (Linear), in batch 13"),
    ],
)
def test_the_source_is_named(runtime, tmp_path, doom, place):
    folder = run_doomed(runtime, tmp_path, doom)
    edit(tmp_path)
    outcome = replay(runtime, folder, first_nan=True)
    assert (outcome.result, outcome.start) == ("reproduced", 8)
    assert (outcome.batch_idx, outcome.sample_indices) == (13, SAMPLES)
    assert outcome.failure.message.endswith(f"first appears in {place}.")
    assert " in train_batch\n" in outcome.failure.traceback
    if doom == "gradient":
        fixed = replay(runtime, folder, first_nan=True, current_code=True)
        assert (fixed.result, fixed.failure) == ("not_reproduced", None)


def test_the_rank_that_has_the_source_speaks(runtime, tmp_path):
    """Rank 1's gradient reaches both ranks' weights, so both get a loss that is not finite."""
    ranks = {"resources.slots_per_trial": 2, "data.rank": 1}
    outcome = replay(runtime, run_doomed(runtime, tmp_path, "gradient", ranks), first_nan=True)
    assert (outcome.result, outcome.rank) == ("reproduced", 1)
    assert "the gradient of 0.bias, in batch 12" in outcome.failure.message
