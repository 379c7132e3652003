"""Runs workloads on torch, with no knowledge of sockets or of the log.

`trial/` drives a `PyTorchTrial`, and `script/` a script. The other modules serve both.
"""
