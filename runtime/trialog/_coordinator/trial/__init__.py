"""One open trial: its calls, its workers, their catch-up and their checkpoints."""
