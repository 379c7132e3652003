"""What crosses a socket or lies on disk. No I/O.

This package is internal to trialog; docs/log-format.md describes the bytes.
"""
