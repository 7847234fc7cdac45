"""The plain data that the layers pass to each other. No torch."""
