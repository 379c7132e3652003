"""Holds `pytorch.TorchWriter`, at the path that it has in Determined."""
