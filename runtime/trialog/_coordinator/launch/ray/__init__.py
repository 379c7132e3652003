"""Launches workers on a Ray cluster. In the coordinator, only this package imports Ray."""
