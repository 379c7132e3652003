"""Seeds the generators that a script makes with no seed, as gymnasium does for an environment.

Each gets a seed from the script's position, so none draws from the system's entropy.
"""

import collections
import hashlib
import random
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from trialog._engine.seeding import Seeder


class Entropy:
    """Making one takes over the source of NumPy's seeds, and of `random.Random()` in own code."""

    def __init__(self, is_own: Callable[[str], object]) -> None:
        self._thread, self._position = threading.get_ident(), Seeder.latest[0]
        self._calls: collections.Counter[str] = collections.Counter()
        bit_generator: Any = np.random.bit_generator
        self._of_system, bit_generator.randbits = bit_generator.randbits, self._bits
        make = random.Random.__init__

        def seeded(generator: random.Random, x: Any = None) -> None:
            # A library may need a generator that differs between processes, as `tempfile` does.
            is_wanted = x is None and is_own(sys._getframe(1).f_code.co_filename)
            make(generator, self._bits(128) if is_wanted else x)

        random.Random.__init__ = seeded  # type: ignore[method-assign, assignment]

    def _bits(self, count: int) -> int:
        if threading.get_ident() != self._thread:
            return int(self._of_system(count))
        if self._position is not Seeder.latest[0]:
            self._position, self._calls = Seeder.latest[0], collections.Counter()
        # Calls are counted by caller, since a library may make one generator as it is imported.
        caller = sys._getframe(1).f_code.co_qualname
        self._calls[caller] += 1
        text = f"{self._position}/{caller}/{self._calls[caller]}"
        return int.from_bytes(hashlib.shake_128(text.encode()).digest(count // 8))
