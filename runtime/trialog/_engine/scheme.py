"""The numbered schemes of the engine, as named choices. A trial keeps the one that it began in."""

from attrs import frozen


@frozen
class Scheme:
    """Each choice is a change to results. Scheme 1 has none of them."""

    keeps_modes: bool = False
    """A part's mode lasts. Otherwise each step begins with `train()` on every model."""
    loads_on_one_thread: bool = False
    """The worker loads with one thread, as loader processes do."""
    seeds_device_for_loading: bool = False
    """Samplers, and loading in the worker, find the device's generator seeded too."""
    unique_chunk_seeds: bool = False
    """No two chunks of a lazy sampler share a seed."""
    seeds_children_by_epoch: bool = False
    """Loader processes get new seeds in each epoch, and the same batches after a restore."""
    copies_indices: bool = False
    """A sampler may change a list after it has yielded it."""
    overrules_benchmark: bool = False
    """`cudnn.benchmark` stays off. Otherwise a trial that turns it on gets only a notice."""
    refuses_unlike_ranks: bool = False
    """Ranks that differ in a way that need not hang them are refused, as those that must are."""


SCHEMES = {
    1: Scheme(),
    2: Scheme(
        keeps_modes=True,
        loads_on_one_thread=True,
        seeds_device_for_loading=True,
        unique_chunk_seeds=True,
        seeds_children_by_epoch=True,
        copies_indices=True,
        overrules_benchmark=True,
        refuses_unlike_ranks=True,
    ),
}
