"""Tool calls and reasoning: how they are prompted for, constrained by a grammar and parsed."""
