"""The CPU's blocks, as the check of look-alikes runs them."""

import numpy as np
import torch
from torch import Tensor

from pagemoe.decode.blocks import Chain, Decoder
from pagemoe.decode.check import Outputs, Runner
from pagemoe.decode.cpu.lowering import accepts
from pagemoe.decode.cpu.step import Step
from pagemoe.decode.probe import stand_in_rows
from pagemoe.decode.state import Sequences
from pagemoe.experts.step import StepContext
from pagemoe.kernels.matrix import cpu_kernels


def _run(decoder: Decoder, blocks: Chain, x: Tensor, sequences: Sequences) -> Outputs:
    step, threads = Step(decoder, blocks, torch.float32, torch.float32, _mix), torch.get_num_threads()
    step.bind([sequences], 1)
    return step.output_of, step.run(x, [sequences], StepContext(), cpu_kernels().use_threads(threads), False)


def _mix(x: np.ndarray, choices: np.ndarray) -> np.ndarray:
    return stand_in_rows(torch.from_numpy(x), torch.from_numpy(choices)).numpy()


RUNNER = Runner(accepts, _run)
