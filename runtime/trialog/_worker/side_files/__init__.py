"""Keeps what a script writes in a side run away from the files of its real runs."""
