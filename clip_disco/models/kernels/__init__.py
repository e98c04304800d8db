"""Faster forms of the same arithmetic: packed weights, and CUDA graphs."""
