"""Grouping unlabelled faces by person."""
