"""Optimizer updates: accumulation, schedulers and mixed precision."""
