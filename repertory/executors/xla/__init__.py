"""Compiles regions of a graph through JAX, for the CPU or a GPU, from the ops' own kernels.

Only `devices` may be imported where JAX is not installed.
"""
