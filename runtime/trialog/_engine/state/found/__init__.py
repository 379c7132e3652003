"""Finds what a trial has changed since it was built, saves that, and restores it in place.

Building is seeded, so every worker builds the same objects. `graph` walks them once, and names each
by its path. `saving` pickles the differences from that walk, and `restoring` writes them into the
objects that another worker has built. A driver calls them through `finding.FoundState`.
"""
