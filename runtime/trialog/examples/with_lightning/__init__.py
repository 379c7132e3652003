"""A Lightning script, which is a trial with no line changed."""
