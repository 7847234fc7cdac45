"""Tensor parallelism on torch.distributed: how ranks meet, talk and end together."""
