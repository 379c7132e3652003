"""Replay, export and fork, which rebuild a trial's past state on workers."""
