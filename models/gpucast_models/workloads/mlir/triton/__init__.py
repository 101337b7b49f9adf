"""Triton kernels, whose work is counted by following their addresses.

The slowest of its DRAM traffic, L2 traffic, arithmetic and products, as a GEMM on the same tile, gives a
kernel's time. Its memory is what it touches.
"""
