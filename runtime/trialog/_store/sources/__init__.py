"""Finding the files that make up a trial's code."""
