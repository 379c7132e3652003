import pytest

from support.frameworks import calm_runs


@pytest.fixture(scope="session")
def calm(runtime, tmp_path_factory):
    return calm_runs(runtime, tmp_path_factory)
