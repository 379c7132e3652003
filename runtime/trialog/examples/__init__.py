"""Trials to run and to copy. Each folder holds a `trial.py` and its `config.yaml`."""
