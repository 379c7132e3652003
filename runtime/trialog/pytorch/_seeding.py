"""Randomness as a function of position, so that no generator's state needs saving."""

import hashlib
import random
import struct

import numpy as np
import torch

_LOW_32 = 0xFFFFFFFF  # torch's CPU generator and NumPy's global one read no more of a seed.
_ODD = 0x9E3779B1  # So no two positions of a stream share a seed.


class Stream:
    """Call it with a position to seed `random`, NumPy and torch."""

    def __init__(self, key: str, generators: list[torch.Generator]) -> None:
        # All three are Mersenne Twisters: given one seed they would draw the same numbers.
        digest = hashlib.blake2b(key.encode(), digest_size=12).digest()
        self._python, self._numpy, self._torch = struct.unpack("<3I", digest)
        self._generators = generators

    def __call__(self, position: int) -> None:
        step = position * _ODD
        random.seed((self._python + step) & _LOW_32)
        np.random.seed((self._numpy + step) & _LOW_32)
        for generator in self._generators:  # torch.manual_seed is two hundred times slower.
            generator.manual_seed((self._torch + step) & _LOW_32)

    def private(self, position: int, salt: int) -> int:
        """A seed for a generator of the user's own."""
        return int(((self._torch ^ self._numpy) + (position + salt * _ODD) * _ODD) & _LOW_32)


class Seeds:
    def __init__(self, seed: int | str, device: torch.device) -> None:
        self._seed = seed
        self._device = device

    def own(self, rank: int) -> "Seeds":
        """For draws in which the ranks should differ."""
        return Seeds(f"{self._seed}/rank {rank}", self._device) if rank else self

    def stream(self, purpose: str, *, host_only: bool = False) -> Stream:
        """`host_only` is for loader children, which must not touch CUDA."""
        generators = [torch.default_generator]
        if self._device.type == "cuda" and not host_only:
            generators.append(torch.cuda.default_generators[self._device.index])
        return Stream(f"{self._seed}/{purpose}", generators)
