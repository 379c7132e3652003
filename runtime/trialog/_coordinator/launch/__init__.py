"""Starts worker processes, on this machine or on Ray, and carries their messages."""
