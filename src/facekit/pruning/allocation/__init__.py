"""How many channels to take from each group."""
