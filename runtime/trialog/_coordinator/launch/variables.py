"""A worker's environment variables, and which of them need a fork server of their own."""

import re
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar

from trialog._errors import ConfigError

T = TypeVar("T")

Changes = Mapping[str, str | None]
"""A value for each name, or None to remove it."""
ServerKey = frozenset[tuple[str, str | None]]
"""The changes to the base environment with which a fork server was started."""

_LONGEST = 128 << 10
"""What Linux allows for one variable."""
_READ_BY_COMPILED_CODE = re.compile(
    r"(LD|DYLD|MALLOC|GLIBC|LC|OMP|GOMP|KMP|MKL|MKLDNN|DNNL|ONEDNN|OPENBLAS|GOTO|BLIS|VECLIB|NPY"
    r"|NUMPY|ATEN|C10|CAFFE2|GLOG|FBGEMM|KINETO|TP|TCMALLOC|MIMALLOC|ASAN|OPENSSL|CUDA|CUDNN|CUBLAS"
    r"|CUBLASLT|CUPTI|NVIDIA|NCCL|GLOO|HIP|ROCR|HSA|MIOPEN)_.*"
    r"|(PYTHON|TORCH|PYTORCH).*|LANG|LANGUAGE|LOCPATH|TZ|HOME"
)
"""What the loader, Python itself and torch's libraries may read before a worker is forked."""
_OURS = {
    "CUDA_VISIBLE_DEVICES": "Name the devices in open_runtime's slots",
    "PYTHONHASHSEED": "It is 0 in every worker, so that sets keep their order. Leave it out",
}


def checked_base(env: object) -> dict[str, str]:
    return {name: value for name, value in _checked(env).items() if value is not None}


def checked_changes(env: object) -> dict[str, str | None]:
    changes = _checked({} if env is None else env)
    for name in _OURS.keys() & changes.keys():
        if (name, changes[name]) != ("PYTHONHASHSEED", "0"):
            raise ConfigError(f"env cannot change {name} for one trial. {_OURS[name]}.")
    return changes


def applied(base: Mapping[str, str], changes: Changes) -> dict[str, str]:
    return {name: value for name, value in {**base, **changes}.items() if value is not None}


async def server_for(
    changes: Changes,
    serving: Callable[[ServerKey], Awaitable[T]],
    names_read: Callable[[T], frozenset[str]],
) -> T:
    """Find a fork server that has read none of these variables with another value.

    Each server says which names its Python code has looked up. Any other change is made in the
    worker, after the fork, and so costs no cold start.
    """
    key = frozenset(each for each in changes.items() if _READ_BY_COMPILED_CODE.fullmatch(each[0]))
    while True:
        read = names_read(server := await serving(key))
        if (wider := key | {each for each in changes.items() if each[0] in read}) == key:
            return server
        key = wider


def _checked(env: object) -> dict[str, str | None]:
    """No message here shows a value, since it may be a secret."""
    if not isinstance(env, Mapping):
        raise ConfigError(f"env is a {type(env).__name__}. Give a dict of names and values.")
    for name, value in env.items():
        if not isinstance(name, str) or not re.fullmatch("[^=\0]+", name):
            shown = repr(name.partition("=")[0]) if isinstance(name, str) else type(name).__name__
            raise ConfigError(f"env has a bad name, {shown:.60}. Use text with no = in it.")
        if not isinstance(value, str | None):
            kind = type(value).__name__
            raise ConfigError(f"env[{name!r:.60}] is of type {kind}. Give text, or None.")
        if re.search("[\0\ud800-\udc7f\udd00-\udfff]", name + (value or "")):
            raise ConfigError(f"env has a null or a broken character in {name!r:.60}. Remove it.")
        if len(f"{name}={value}".encode(errors="replace")) >= _LONGEST:
            raise ConfigError(f"env has over 128 KiB for {name:.60}. Pass the path of a file.")
    return dict(env)
