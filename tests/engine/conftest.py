import sys

import pytest


@pytest.fixture(autouse=True)
def nothing_compiled(monkeypatch):
    """Other tests import inductor, which an engine in this process would take for its trial's."""
    monkeypatch.delitem(sys.modules, "torch._inductor.compile_fx", raising=False)
