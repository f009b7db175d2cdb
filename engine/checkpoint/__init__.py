"""Opening, indexing and writing checkpoints, stores and runs, and every use of transformers' internals."""
