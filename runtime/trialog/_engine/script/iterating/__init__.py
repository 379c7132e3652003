"""Iterators whose place a checkpoint can hold: passes over loaders, and generators."""
