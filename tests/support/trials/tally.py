"""A module with state, which a trial imports only once it is training."""

import abc

total = 0


class Tally(abc.ABC):  # noqa: B024
    calls = 0


def add(seen=[]):  # noqa: B006
    global total
    total += 3
    Tally.calls += 1
    seen.append(total)
    return total + Tally.calls + len(seen)
