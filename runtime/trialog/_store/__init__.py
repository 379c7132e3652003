"""The trial folder: log, lock, checkpoints and recorded code."""
