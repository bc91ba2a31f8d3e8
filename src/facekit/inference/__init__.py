"""Detection and recognition, without torch."""
