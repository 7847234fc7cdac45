"""Turns a plan into tensors, runs the models and reads their results."""
