"""Marks the training loops of libraries, so that a script which uses one needs no marks."""
