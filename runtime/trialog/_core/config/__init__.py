"""A trial's settings: their keys, their checks, and lengths in batches."""
