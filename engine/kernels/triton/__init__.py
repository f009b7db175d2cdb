"""Kernels for a GPU. Importing any of them imports Triton."""
