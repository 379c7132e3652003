"""How attention is made deterministic on CUDA, checked with no GPU."""

import pytest
import torch

from trialog._engine import environment


@pytest.fixture
def strict():
    libraries = []
    torch.set_deterministic_debug_mode("warn")
    yield lambda operator: libraries.append(environment.run_strictly(operator))
    torch.set_deterministic_debug_mode("default")
    for library in libraries:
        library._destroy()


def test_only_the_chosen_operator_loses_the_right_to_warn(strict):
    arguments = torch.zeros(3), torch.tensor([0]), torch.ones(1)
    with pytest.warns(UserWarning, match="put_ does not have a deterministic"):
        torch.Tensor.put_(*arguments)
    strict("put_")
    with pytest.raises(RuntimeError, match="put_ does not have a deterministic"):
        torch.Tensor.put_(*arguments)
    assert torch.is_deterministic_algorithms_warn_only_enabled()


def test_the_backward_pass_of_each_fused_attention_runs_strictly(strict, monkeypatch):
    for operator in environment._FUSED_ATTENTION:
        strict(operator)
    modes, aten = [], torch.ops.aten
    query = torch.empty(1, 2, 8, 16, device="meta", dtype=torch.bfloat16, requires_grad=True)
    flash = aten._scaled_dot_product_flash_attention(query, query, query)[0]
    efficient = aten._scaled_dot_product_efficient_attention(query, query, query, None, True)[0]
    with monkeypatch.context() as patch:
        patch.setattr(torch, "set_deterministic_debug_mode", modes.append)
        (flash + efficient).sum().backward()
    assert (modes, query.grad.shape) == (["error", 1] * 2, query.shape)
