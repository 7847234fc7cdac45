"""Which tokens are computed in which step, and where their keys and values live. No torch."""
