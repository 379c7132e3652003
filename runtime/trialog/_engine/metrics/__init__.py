"""The metrics of a step or a validation, over all ranks."""
