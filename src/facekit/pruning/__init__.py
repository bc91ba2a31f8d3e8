"""Pruning in plain torch."""
