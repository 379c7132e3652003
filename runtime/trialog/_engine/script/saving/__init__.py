"""Saves and restores the variables of a script."""
