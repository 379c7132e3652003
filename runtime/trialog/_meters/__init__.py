"""What stands behind `trialog.metrics`."""
