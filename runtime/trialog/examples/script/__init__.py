"""A plain training script whose loops are marked. `trialog init --script` writes it."""
