"""Lockstep: tokens and logprobs that depend on the request alone."""
