"""The implementation of `trialog.metrics`."""
