"""One decoder, its description and its weights."""
