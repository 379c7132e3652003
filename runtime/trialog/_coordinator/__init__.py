"""Runs trials: their calls, workers, logs and slots. It uses trio, and never imports torch."""
