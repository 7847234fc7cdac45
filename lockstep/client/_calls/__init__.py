"""The Generate and Detokenize calls behind each choice."""
