"""Sends a trial's config, metrics and status from its log to experiment trackers."""
