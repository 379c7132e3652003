"""What a checkpoint holds, and how it is copied and restored."""
