"""Model files, and running them: import, int8, sessions and the choice among them."""
