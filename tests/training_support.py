"""Running the command line, training beside a resident reference, and breaking a run at a chosen moment."""

import contextlib
import functools
import io
import itertools
import json
import multiprocessing
import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file
from torch import nn

import pagemoe
from pagemoe.cli.main import main
from pagemoe.training.trainer import Trainer

TEXT = "".join(f"Line {n}: the quick brown fox jumps over {n * n} lazy dogs.\n" for n in range(12))
LORA = pagemoe.LoraConfig(rank=3, alpha=6.0)


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out.splitlines()[-1])

    @property
    def refusal(self):
        """The one line that a refused command may print."""
        assert self.status != 0
        assert self.err.startswith("error: ") and self.err.count("\n") == 1, self.err
        return self.err


def cli(*words):
    out, err, status = io.StringIO(), io.StringIO(), 0
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), mock.patch.dict(os.environ):
        try:
            main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
    return Outcome(status, out.getvalue(), err.getvalue())


def text_file(folder, text=TEXT, name="text.txt"):
    (folder / name).write_bytes(text.encode())
    return folder / name


def train_words(source, data, out, *more):
    """A short run. A flag in `more` overrides the one here."""
    sizes = ("--steps", 4, "--batch-size", 2, "--seq-len", 8, "--lr", 0.01, "--device", "cpu", "--json")
    return ["train", source, "--data", data, "--out", out, *sizes, *more]


def manifest_of(run):
    return json.loads((run / "pagemoe-run.json").read_text())


def saved_tensors(run):
    """Every current tensor of a run's last save, read with the safetensors library."""
    found = {}
    for name, record in manifest_of(run)["files"].items():
        for key, tensor in load_file(run / "pages" / name).items():
            if not record["held"] or int(key.partition(".")[0]) in record["experts"]:
                found[record["kind"], record["layer"], key] = tensor.clone()
    return found


def metrics_of(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def flip_byte(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def build(folder, method="all", device="cpu", **options):
    lora = LORA if method == "lora" else None
    return pagemoe.build_paged(folder, device, trainable=method, lora=lora, **options)


def micro_batches(step, count=2, device="cpu"):
    """Each has a different number of labelled tokens."""
    generator, batches = torch.Generator().manual_seed(step), []
    for number in range(count):
        ids = torch.randint(0, 256, (1, 7), generator=generator)
        labels = ids.masked_fill(torch.arange(7) < 4 * (number % 2), -100)
        batches.append({"input_ids": ids.to(device), "labels": labels.to(device)})
    return batches


def train(model, steps=3, count=2, /, **settings):
    trainer = Trainer(model, pagemoe.TrainConfig(**{"lr": 0.01, "eps": 1e-4} | settings))
    for step in range(steps):
        trainer.train_step(micro_batches(step, count, next(model.parameters()).device))
    return trainer


def logits_of(model):
    with torch.no_grad():
        return model.eval()(input_ids=torch.arange(0, 250, 10)[None]).logits


def optimizer_state(optimizer):
    """Step counts and state tensors by the name of the trunk parameter or by (layer, expert)."""
    saved, names = optimizer.state_dict(), list(optimizer.trunk())
    found = {
        names[number]: {key: torch.as_tensor(value).clone() for key, value in state.items()}
        for number, state in saved["state"].items()
    }
    for experts in saved["experts"]:
        found |= {key: tensors | {"step": torch.tensor(step)} for key, (step, tensors) in experts.items()}
    return found


class OwnModel(nn.Module):
    """A user's module with dropout, a buffer and a scalar parameter."""

    def __init__(self, seed=0, resident=2, width=6):
        super().__init__()
        torch.manual_seed(seed)
        experts = pagemoe.PagedExperts(
            num_experts=5, hidden_size=width, intermediate_size=7, bias=True, resident=resident
        )
        self.norm, self.dropout = nn.BatchNorm1d(width), nn.Dropout(0.2)
        self.moe, self.gain = pagemoe.PagedMoE(experts, top_k=2), nn.Parameter(torch.tensor(1.5))

    def forward(self, x):
        return (self.gain * self.moe(self.dropout(self.norm(x))) - x).square().mean()


@contextlib.contextmanager
def before_each_call(names, action):
    """Call `action(number, name, arguments)` before each of these functions of `os`. Yields the names called."""
    calls, numbers = [], itertools.count()

    def wrapper(name, original, *arguments, **options):
        calls.append(name)
        action(next(numbers), name, arguments)
        return original(*arguments, **options)

    with contextlib.ExitStack() as stack:
        for name in names:
            stack.enter_context(mock.patch.object(os, name, functools.partial(wrapper, name, getattr(os, name))))
        yield calls


DISK_CALLS = ("pwrite", "fsync", "replace", "unlink")


def killed_at(moment, words):
    """In a child: run a command, and die before its disk call number `moment`, or half-way through a write."""
    pwrite = os.pwrite

    def die(number, name, arguments):
        if number == moment:
            if name == "pwrite":
                pwrite(arguments[0], arguments[1][: len(arguments[1]) // 2], arguments[2])
            os.kill(os.getpid(), signal.SIGKILL)

    with before_each_call(DISK_CALLS, die):
        cli(*words)


def signalled_in_step(step, signals, words):
    """In a child: run a command that gets `signals` between the backward pass and the update of `step`."""
    update = Trainer._update

    def interrupted(trainer):
        for number in signals if trainer.steps + 1 == step else ():
            signal.raise_signal(number)
        return update(trainer)

    with mock.patch.object(Trainer, "_update", interrupted):
        raise SystemExit(cli(*words).status)


def signalled_with_no_reader(number, words):
    """In a child: as `signalled_in_step` for step 2, when whatever read stderr has gone, as `tee` does on Ctrl-C."""
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, 2)
    sys.stderr = os.fdopen(2, "w", closefd=False)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    with mock.patch.object(contextlib, "redirect_stderr", contextlib.nullcontext):
        signalled_in_step(2, [number], words)


def terminated_while_writing(words):
    """In a child."""
    with before_each_call(["pwrite"], lambda *_: signal.raise_signal(signal.SIGTERM)):
        raise SystemExit(cli(*words).status)


def _child(function, arguments):
    torch.set_num_threads(1)
    function(*arguments)


def forkserver():
    """Its processes are forked from a server that has already imported everything."""
    context = multiprocessing.get_context("forkserver")
    families = (f"transformers.models.{name}.modeling_{name}" for name in ("qwen3_moe", "granitemoe"))
    ours = ("pagemoe.training.loop", "pagemoe.cli.train", "pagemoe.distributed.start")
    context.set_forkserver_preload(["pytest", "torch._dynamo", "torch.distributed.optim", *ours, *families])
    return context


def start_child(function, *arguments):
    """Run `function` in a process of its own."""
    process = forkserver().Process(target=_child, args=(function, arguments))
    process.start()
    return process


def in_child(function, *arguments):
    """The exit code of `function` in such a process."""
    process = start_child(function, *arguments)
    process.join(300)
    if process.exitcode is None:
        process.kill()
        raise TimeoutError(f"{function.__name__} hung")
    return process.exitcode


def write_logits(run, path):
    """In a child."""
    torch.save(logits_of(pagemoe.build_paged(run, "cpu", workdir=Path(path).parent)), path)
