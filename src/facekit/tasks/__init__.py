"""All that differs between kinds of model, with a folder for each kind."""
