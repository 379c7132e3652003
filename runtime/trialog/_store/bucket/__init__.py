"""Keeps a trial in a bucket. docs/log-format.md describes the objects and why they are safe."""
