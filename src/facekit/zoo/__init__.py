"""The catalogue of models, and their way to and from Hugging Face."""
