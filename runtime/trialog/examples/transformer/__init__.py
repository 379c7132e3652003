"""A character-level language model, which `trialog init` copies."""
