"""The CUDA backend's speed, on random weights at real models' shapes. See docs/cuda.md."""
