"""Whole tasks, from a configuration to files on disk."""
