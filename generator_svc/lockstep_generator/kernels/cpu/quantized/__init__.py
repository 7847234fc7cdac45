"""Matmul and embedding on quantized weights.

Each row's activations are rounded to int8 in chunks of 32, by that chunk alone. A chunk's integer
sum with the weights is exact in any order and with any instruction, and the chunks are then added
in float32 in order. So every CPU gives the same bits, in any batch.
"""
