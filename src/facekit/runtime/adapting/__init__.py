"""Edits that bring a foreign graph to our form: float32, channels first, one embedding, any batch."""
