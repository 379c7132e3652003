import signal

import pytest
from hypothesis import settings

import trialog
from support import noisy, results, run
from support.disturbances import Scene

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# Under `make test &` SIGINT is ignored, and each process that a test starts would inherit that.
# With a handler that does nothing, this process still ignores the signal, but exec resets it to the
# default in the others.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, lambda *_: None)


@pytest.fixture(scope="session")
def runtime():
    """One blocking runtime for all tests, since each fork server takes seconds to import torch."""
    with trialog.sync.open_runtime(slots=["cpu"] * 3) as shared:
        yield shared


@pytest.fixture(scope="session")
def undisturbed(runtime, tmp_path_factory):
    """The results of `noisy()` with no fault."""
    folder = tmp_path_factory.mktemp("undisturbed")
    run(runtime, folder, noisy())
    return results(folder)


@pytest.fixture
def scene(tmp_path):
    return Scene(tmp_path)
