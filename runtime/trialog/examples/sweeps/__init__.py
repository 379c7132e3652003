"""Three schedulers over one small trial. Kill any of them, and the same command goes on."""
