"""Checks what a caller passes in, and writes it as protobuf messages."""
