"""Guesses at the next tokens. Nothing here can change an answer, only how soon it comes."""
