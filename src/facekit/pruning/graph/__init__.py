"""Which channels are coupled, and how to cut them out."""
