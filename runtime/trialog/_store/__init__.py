"""What lies on disk: config files, and the trial folder with its log, checkpoints and code."""
