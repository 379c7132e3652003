"""The messages that cross a socket and the events that lie on disk, with their encodings.

This package does no I/O, and is internal to trialog. docs/log-format.md describes the bytes.
"""
