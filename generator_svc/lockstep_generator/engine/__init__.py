"""The loop that runs every request."""
