"""Data parallelism: what the workers of one trial exchange."""
