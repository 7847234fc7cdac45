"""How weights are stored. A format ends here: blocks and kernels see only weight sources."""
