"""Finds each service's replicas, chooses among them, and moves work off those that fail."""
