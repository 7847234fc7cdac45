"""Changes what the generators serve: weights, adapters and pauses."""
