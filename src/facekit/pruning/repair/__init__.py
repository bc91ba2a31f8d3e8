"""Winning back what a cut lost: least squares first, then distillation."""
