"""Constraints on the output, as masks of the tokens that may come next."""
