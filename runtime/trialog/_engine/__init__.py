"""Runs workloads on torch, with no knowledge of sockets or of the log.

`trial/` drives a `PyTorchTrial`. The other modules do not depend on the kind of trial.
"""
