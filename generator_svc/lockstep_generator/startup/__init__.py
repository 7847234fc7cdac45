"""From settings to an engine that is loaded, tested and warm."""
