"""The version of the messages, which must be the same for a coordinator and its workers."""

import zlib

import attrs

from trialog_wire import messages, workloads

RELEASE = "0.1.0"


def _outline() -> bytes:
    """The names of all message classes and their fields, so that changing one changes `VERSION`."""
    classes = [*vars(messages).values(), *vars(workloads).values()]
    return repr(
        [
            (each.__name__, *attrs.fields_dict(each))
            for each in classes
            if isinstance(each, type) and each.__module__.startswith("trialog") and attrs.has(each)
        ]
    ).encode()


VERSION = f"{RELEASE}+{zlib.crc32(_outline()):08x}"
