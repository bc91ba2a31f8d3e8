"""Anchor-free face detectors with five landmarks, in torch."""
