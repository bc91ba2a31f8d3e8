"""Anchor-free face detectors with five landmarks."""
