"""The one async layer. It runs under trio and never imports torch."""
