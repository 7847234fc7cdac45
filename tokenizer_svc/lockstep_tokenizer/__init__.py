"""The tokenizer service: everything about text."""
