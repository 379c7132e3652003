"""Which checkpoints to keep."""

import math

from trialog._core.state import Checkpoint, State


def expired(state: State) -> list[Checkpoint]:
    storage, searcher = state.settings.checkpoint_storage, state.settings.searcher
    usable = [each for each in state.checkpoints if each.position >= state.fresh]
    latest_by_count = {each.position.batches: each for each in usable}
    keep = list(latest_by_count.values())[-max(storage.save_trial_latest, 1) :]

    sign = 1 if searcher.smaller_is_better else -1
    scores = {
        batches: sign * each.metric
        for batches, each in latest_by_count.items()
        if each.metric is not None and not math.isnan(each.metric)
    }
    best = sorted(scores, key=scores.__getitem__)[: storage.save_trial_best]
    keep += [latest_by_count[batches] for batches in best]

    handed_out = {each.position.batches: each for each in usable if each.handed_out}
    counts = {each.position.batches for each in keep}
    keep += [each for batches, each in handed_out.items() if batches in counts]

    if state.first_nan is not None:
        keep += [each for each in usable if each.position.batches < state.first_nan][-1:]
    return [each for each in state.checkpoints if each not in keep]
