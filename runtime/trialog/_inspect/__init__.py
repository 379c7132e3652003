"""Looking into a trial without changing it."""
