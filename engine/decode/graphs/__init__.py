"""Decoding on a GPU, as replays of CUDA graphs."""
