"""Detector families, one a file."""
