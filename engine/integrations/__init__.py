"""The trainers of transformers and TRL, on a paged model."""
