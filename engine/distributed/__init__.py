"""One model on several ranks, over torch.distributed. The rest of the engine sees only a `ParallelContext`."""
