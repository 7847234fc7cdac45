"""The generator service: ids in, ids and logprobs out."""
