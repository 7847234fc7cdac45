"""Describes a model, reads its weights, and chains its blocks into a decoder."""
