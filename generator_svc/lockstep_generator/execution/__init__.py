"""Runs plans on a device. It knows nothing of requests, sequences or the scheduler."""
