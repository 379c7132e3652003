"""Runs workloads on torch. It knows no socket and no log.

`trial/` drives a `PyTorchTrial`. All the rest is for any kind of trial.
"""
