"""Kernels for x86-64 and ARM, written with Numba.

They give the same bits on every CPU. A dot product is one chain of fused multiply-adds, in order;
any other sum runs in 16 lanes that are folded in one fixed order; exp and log are our own; nothing
uses fastmath. Vector width, tile size and thread count only decide which outputs are computed
side by side.
"""
