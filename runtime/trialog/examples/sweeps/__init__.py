"""Three schedulers over one small trial. After a kill, the same command resumes any of them."""
