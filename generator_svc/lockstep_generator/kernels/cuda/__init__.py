"""Kernels for NVIDIA GPUs, written with Triton.

The batch may choose a tile, and whether the parts of a sum run side by side, but never
where a sum is cut or in which order its parts are added. Nothing is autotuned, no float is added
atomically, and the compiler may not fuse a multiply with an add.

Triton compiles a kernel anew when an integer argument becomes 1 or a multiple of 16, or a pointer
becomes aligned. An argument that follows the batch is therefore listed in `do_not_specialize`.
"""
