"""The kernels of a decoder's blocks, and the small machine that runs a list of them without Python.

A kernel is written with `simd` and compiled for the very sizes and dtypes that it is called with. It takes a task's
number, then `Array`s, then constants by keyword. No sum's order depends on threads, or on the other rows of a batch.
"""
