"""A trial with no randomness does what the same training does by hand, bit for bit."""

import pytest
import torch

import trialog
from support import noisy, results, run
from support.trials import exact


def by_hand(window, averaged):
    body, head, adam, sgd, by_epoch, by_update = exact.parts()
    losses = []
    for _ in range(5):
        for batch in exact.loader(23):
            loss = exact.errors(body, head, batch).mean()
            loss.backward()
            losses.append(loss.item())
            if len(losses) % window:
                continue
            for parameter in (*body.parameters(), *head.parameters()):
                parameter.grad /= window if averaged else 1
            exact.clip(body.parameters())
            for optimizer in (adam, sgd):
                optimizer.step()
                optimizer.zero_grad()
            by_update.step()
        by_epoch.step()
    return body.eval(), head.eval(), losses


@pytest.mark.parametrize(
    ("name", "window", "averaged", "loader_workers"),
    [("ByBatch", 1, True, 0), ("Whole", 3, True, 0), ("ByBatch", 2, False, 1)],
)
def test_a_trial_equals_a_plain_loop(runtime, tmp_path, name, window, averaged, loader_workers):
    config = {
        "entrypoint": f"exact:{name}",
        "searcher.max_length": {"epochs": 5},
        "optimizations.aggregation_frequency": window,
        "optimizations.average_aggregated_gradients": averaged,
        "data.loader_workers": loader_workers,
        "resources.threads": torch.get_num_threads(),
    }
    run(runtime, tmp_path, noisy(config), until=7)
    state = run(runtime, tmp_path)
    body, head, losses = by_hand(window, averaged)
    assert [row["metrics"]["loss"] for row in results(tmp_path)["batch"]] == losses
    for model, name in ((body, None), (head, "head")):
        weights = trialog.load_weights(tmp_path, at="latest", model=name)
        torch.testing.assert_close(weights, dict(model.state_dict()), rtol=0, atol=0)
    expected = exact.evaluate(body, head, exact.loader(10))
    assert state.validation_metrics == pytest.approx(expected, rel=1e-12)
