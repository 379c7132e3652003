"""A convolutional classifier. It needs the extra `examples`."""
