"""The MLP and its loader. The working folder must be the one that was given to `prepare`."""

import functools
from types import SimpleNamespace

from _sides import nets

_JOB = SimpleNamespace(net="mlp", digits="digits.npz", ballast_megabytes=0)

build_loader = functools.partial(nets.build_loader, _JOB)
build_model = functools.partial(nets.build_model, _JOB)
