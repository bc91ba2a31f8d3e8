"""Exact graph rewrites: the same function in a form that a runtime computes faster."""
