"""A stand-in for a CUDA device, on which the engine runs unchanged.

Its tensors say that they are on `cuda:0`, and hold real values in host memory. They refuse to mix with CPU tensors,
and new ones are full of NaN. Work runs as late as its stream allows, so a missing wait meets the wrong bytes.
Triton's kernels are interpreted. It has no CUDA graphs, no autocast, no NCCL and no limit on memory.

Installing it cannot be undone, so tests that are marked `stand_in` run in a child process.
"""

from stand_in.counts import counting
from stand_in.memory import pinned
from stand_in.runtime import triton_capable, with_graphs

__all__ = ["counting", "pinned", "triton_capable", "with_graphs"]
