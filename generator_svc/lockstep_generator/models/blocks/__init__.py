"""The parts that a decoder chains. Each has a description, and reads its own weights."""
