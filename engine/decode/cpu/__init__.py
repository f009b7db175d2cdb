"""Decoding one token at a time on the CPU, with as little Python as possible."""
