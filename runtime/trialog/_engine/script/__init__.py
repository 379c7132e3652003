"""Runs a plain script as a trial, from inside the loops that it has marked."""
