"""Which checkpoints to keep."""

import bisect
import math

from trialog._core.state import Checkpoint, State

_MOST_AUTOMATIC = 2
"""Automatic checkpoints to keep: the newest, and one to fall back on if that is damaged."""


def expired(state: State) -> list[Checkpoint]:
    """The committed checkpoints that no rule keeps. docs/config.md lists the rules."""
    storage, searcher = state.settings.checkpoint_storage, state.settings.searcher
    first = bisect.bisect_left(state.checkpoints, state.fresh, key=lambda each: each.position)
    usable, latest = state.checkpoints[first:], max(storage.save_trial_latest, 1)
    by_count = {each.position.batches: each for each in usable if not each.automatic}
    keep = list(by_count.values())[-latest:]

    sign = 1 if searcher.smaller_is_better else -1
    scores = {
        batches: sign * each.metric
        for batches, each in by_count.items()
        if each.metric is not None and not math.isnan(each.metric)
    }
    best = sorted(scores, key=scores.__getitem__)[: storage.save_trial_best]
    keep += [by_count[batches] for batches in best]

    handed_out = {each.position.batches: each for each in usable if each.handed_out}
    counts = {each.position.batches for each in keep}
    keep += [each for batches, each in handed_out.items() if batches in counts]

    if state.settings.recovery.checkpoint_interval != "auto":
        keep += list({each.position.batches: each for each in usable}.values())[-latest:]
    elif usable and usable[-1].automatic:
        keep += usable[-min(latest, _MOST_AUTOMATIC) :]

    if usable and usable[-1].has_live_graph:
        keep += [each for each in usable if not each.has_live_graph][-1:]
    for depth in range(usable[-1].depth if usable else 0):
        keep += [each for each in usable if each.depth == depth][-1:]
    if state.left_early:  # A fork of such a script goes back a batch.
        keep += [each for each in usable if each.position.batches < state.steps_completed][-1:]
    if state.first_nan is not None:
        keep += [each for each in usable if each.position.batches < state.first_nan][-1:]
    kept = {each.uuid for each in keep}
    return [each for each in state.checkpoints if each.uuid not in kept]
