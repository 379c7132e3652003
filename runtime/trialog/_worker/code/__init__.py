"""Makes a worker run a trial's recorded code in place of the files as they are now."""
