"""Decoding steps that bypass transformers' modules, on a CPU or as CUDA graphs."""
