"""Ways to score channels, one a file."""
