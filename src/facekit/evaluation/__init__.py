"""Accuracy, latency and reports, without torch."""
