"""Batches that are the same after a restore, from the user's own loaders."""
