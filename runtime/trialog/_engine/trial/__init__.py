"""The driver of a `PyTorchTrial`: it builds the class and runs the loop around it."""
