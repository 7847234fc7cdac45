"""Tool calls and reasoning: how they are put to a model, bound by a grammar and read back."""
