"""Reads, follows, compares and summarises trials without changing them."""
