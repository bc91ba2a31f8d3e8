"""Ways to mask weights, one a file."""
