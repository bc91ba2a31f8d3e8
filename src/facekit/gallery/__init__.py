"""Enrolled people: storing and searching their faces."""
