"""GGUF, llama.cpp's container, as a checkpoint. docs/gguf.md says what is read and what is refused."""
