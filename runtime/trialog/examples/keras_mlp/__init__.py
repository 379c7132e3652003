"""A Keras 3 model on the torch backend. It needs the extra `keras`."""
