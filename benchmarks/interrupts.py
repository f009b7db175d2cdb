"""Real Ctrl-Cs at seeded moments of using a paged model. After each, it must give the bits of an undisturbed twin."""

import argparse
import faulthandler
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

import pagemoe

Work = Callable[[], object]
# Another process sends them, since a thread of this one could do so only while it held the GIL.
_SENDER = """
import os, signal, sys, time
for line in sys.stdin:
    time.sleep(float(line))
    os.kill(int(sys.argv[1]), signal.SIGINT)
"""
_HANG_SECONDS = 120
IDS = torch.arange(3, 250, 19)[None]
BATCH = {"input_ids": IDS, "labels": IDS}


class Subject:
    """A model with few slots, so that reads and spills are always under way."""

    def __init__(self, source: Path, *, trainer: bool = False, **settings: object) -> None:
        self.source = source
        self.model = pagemoe.build_paged(source, "cpu", resident="25%")
        config = pagemoe.TrainConfig(lr=1e-3, **settings)  # type: ignore[arg-type]
        self.trainer = pagemoe.Trainer(self.model, config) if trainer else None
        self.optimizer = self.trainer.optimizer if self.trainer else pagemoe.PagedAdamW(self.model, lr=1e-3)

    def logits(self) -> torch.Tensor:
        with torch.no_grad():
            return self.model.eval()(IDS).logits

    def generate(self) -> torch.Tensor:
        return self.model.eval().generate(IDS, max_new_tokens=4, do_sample=False, eos_token_id=None)

    def backward(self) -> None:
        self.model.train()(**BATCH).loss.backward()

    def step(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()

    def train_step(self) -> None:
        assert self.trainer is not None
        self.model.train()
        self.trainer.train_step([BATCH] * self.trainer.config.grad_accum)


def inference(subject: Subject, twin: Subject, interrupt: Callable[[Work], bool], name: str) -> str:
    cut = interrupt(getattr(subject, name))
    assert torch.equal(getattr(subject, name)(), getattr(twin, name)())
    return "stopped" if cut else "too late"


def first_reply(subject: Subject, twin: Subject, interrupt: Callable[[Work], bool]) -> str:
    """A new model fills its slots, and finds out which fast paths suit it."""
    subject.model.pager.close()
    subject.model = Subject(subject.source).model
    return inference(subject, twin, interrupt, "generate")


def backward(subject: Subject, twin: Subject, interrupt: Callable[[Work], bool]) -> str:
    """The careless user steps anyway."""
    interrupt(subject.backward)
    try:
        subject.step()
    except ValueError:
        subject.model.zero_grad()
        return "reported"
    if not subject.optimizer.grad_norm:
        return "not begun"
    twin.backward()
    twin.step()
    return "finished"


def optimiser_step(subject: Subject, twin: Subject, interrupt: Callable[[Work], bool]) -> str:
    subject.backward()
    subject.optimizer.grad_norm = None
    interrupt(subject.optimizer.step)
    subject.optimizer.zero_grad()
    if subject.optimizer.grad_norm is None:
        return "not begun"
    twin.backward()
    twin.step()
    return "finished"


def train_step(subject: Subject, twin: Subject, interrupt: Callable[[Work], bool]) -> str:
    interrupt(subject.train_step)
    assert subject.trainer is not None and twin.trainer is not None
    if subject.trainer.steps == twin.trainer.steps:
        return "undone"
    twin.train_step()
    return "finished"


CASES: dict[str, tuple[Callable[..., str], dict[str, object]]] = {
    "forward": (lambda *given: inference(*given, "logits"), {}),
    "generate": (lambda *given: inference(*given, "generate"), {}),
    "first generate": (first_reply, {}),
    "backward": (backward, {}),
    "optimiser step": (optimiser_step, {}),
    "train_step": (train_step, {"trainer": True}),
    "train_step, 2 micro-batches": (train_step, {"trainer": True, "grad_accum": 2}),
    "train_step, stepping in backward": (train_step, {"trainer": True, "step_in_backward": True}),
}


@contextmanager
def sending_signals() -> Iterator[Callable[[Work, float], bool]]:
    """Yields a function that runs work with a SIGINT due after so many seconds, and says if it was cut short."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
    words = [sys.executable, "-S", "-c", _SENDER, str(os.getpid())]
    with subprocess.Popen(words, stdin=subprocess.PIPE, bufsize=0) as sender:

        def run(work: Work, seconds: float) -> bool:
            assert sender.stdin is not None
            ended = False
            try:
                sender.stdin.write(b"%f\n" % seconds)
                work()
                ended = True
                time.sleep(_HANG_SECONDS / 2)
            except KeyboardInterrupt:
                return not ended
            finally:
                torch.set_grad_enabled(True)  # the signal may have hit this file's own `no_grad`
            raise AssertionError("the signal was swallowed")

        yield run


def outcomes(source: Path, name: str, signals: int, send: Callable[[Work, float], bool]) -> Counter[str]:
    case, settings = CASES[name]
    subject, twin = (Subject(source, **settings) for _ in range(2))  # type: ignore[arg-type]
    moments, durations = random.Random(name), list[float]()

    def rehearse(work: Work) -> bool:
        start = time.perf_counter()
        work()
        durations.append(time.perf_counter() - start)
        return False

    for _ in range(2):
        case(subject, twin, rehearse)
    found = Counter[str]()
    for number in range(signals):
        found[case(subject, twin, lambda work: send(work, moments.random() * min(durations)))] += 1
        assert torch.equal(subject.logits(), twin.logits()), f"other bits after signal {number} of {name}"
    for each in (subject, twin):
        each.model.pager.close()
    return found


if __name__ == "__main__":
    from common import print_table, scratch

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--signals", type=int, default=1000)
    parser.add_argument("--model", type=Path, help="a folder; by default the demo preset")
    options = parser.parse_args()
    with scratch() as folder, sending_signals() as sender:
        if options.model is None:
            pagemoe.create(folder / "model")

        def watched(work: Work, seconds: float) -> bool:
            faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)
            return sender(work, seconds)

        each = -(-options.signals // len(CASES))
        found = ((name, outcomes(options.model or folder / "model", name, each, watched)) for name in CASES)
        rows = ([name, each, ", ".join(f"{n} {how}" for how, n in ends.most_common())] for name, ends in found)
        print_table(["Work", "Signals", "Outcome"], rows)
        print("No hang, and the same bits after each.")
