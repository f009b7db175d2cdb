"""Real processes over gloo on the loopback interface. They are started once, and run one case after another."""

import functools
import importlib.util
import itertools
import os
import pickle
import sys
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist
from torch import nn
from training_support import forkserver

import pagemoe
from pagemoe.experts.module import experts_in
from pagemoe.pager.errors import PagemoeError

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
PATIENCE = 200  # seconds; a case takes one or two
WIDTH = 6


class Died:
    """The answer of a process that is gone."""


class World:
    def __init__(self, size, folder):
        self.size, self.folder, self.processes, self.pipes = size, folder, [], []
        self.numbers = itertools.count()

    def start(self):
        context = forkserver()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            self.pipes.append(ours)
            self.processes.append(context.Process(target=_serve, args=(rank, self.size, self.folder, theirs)))
            self.processes[-1].start()
            theirs.close()

    def __call__(self, function, *arguments, wait_for=None, **options):
        """Each rank's result of `function`, a test module's own, run in a new process group."""
        if not self.processes:
            self.start()
        store = self.folder / f"store-{next(self.numbers)}"
        for pipe in self.pipes:
            pipe.send_bytes(pickle.dumps((function.__code__.co_filename, function.__name__, store, arguments, options)))
        answers = [self._answer(pipe) for pipe in self.pipes[:wait_for]]
        failures = [trace for trace, _ in answers if trace]
        if failures or wait_for or any(result is Died for _, result in answers):
            self.stop()
        assert not failures, "\n".join(failures)
        return [result for _, result in answers]

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.pipes = [], []

    def _answer(self, pipe):
        if not wait([pipe], PATIENCE):
            self.stop()
            raise TimeoutError("a rank hung")
        try:
            return pickle.loads(pipe.recv_bytes())
        except EOFError:
            return None, Died


@functools.cache
def _module(path):
    spec = importlib.util.spec_from_file_location("case", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _serve(rank, size, folder, pipe):
    torch.set_num_threads(1)
    if hasattr(os, "SCHED_BATCH"):  # with more threads than cores, not preempting on wake-up halves gloo's latency
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.environ.update(LOOPBACK, RANK=str(rank), WORLD_SIZE=str(size), XDG_CACHE_HOME=str(folder / "cache"))
    while True:
        path, name, store, arguments, options = pickle.loads(pipe.recv_bytes())
        limit = timedelta(seconds=PATIENCE // 2)
        dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=size, timeout=limit)
        try:
            answer = None, getattr(_module(path), name)(*arguments, **options)
        except BaseException:
            pipe.send_bytes(pickle.dumps((f"rank {rank}: {traceback.format_exc()}", None)))
            return  # so that the other ranks stop waiting for this one
        dist.destroy_process_group()
        pipe.send_bytes(pickle.dumps(answer))


def refusal(function, *arguments, **options):
    """The message of the error that a call must raise."""
    try:
        function(*arguments, **options)
    except PagemoeError as error:
        return str(error)
    raise AssertionError("nothing was refused")


def held_experts(model, ranks):
    """The experts that this rank holds, by the name of their module."""
    modules = experts_in(model)
    return {name: ranks.held(module) for name, module in model.named_modules() if module in modules}


def own_part(whole, held):
    """Of stacked tensors by name, the part that a rank with the experts `held` has."""
    shares = {name: held.get(name.rpartition(".")[0]) for name in whole}
    return {name: whole[name] if s is None else whole[name][s.start : s.stop] for name, s in shares.items()}


def own_gradients(model, ranks):
    """As `paged_gradients`, for the experts of this rank."""
    found = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
    for prefix, held in held_experts(model, ranks).items():
        module = model.get_submodule(prefix)
        found.pop(f"{prefix}.anchor".lstrip("."), None)
        grads = [module.pager.grad(module.layer, expert) for expert in held]
        for name, spec in module.pager.cache.gradients.pool.layers[module.layer].layout.specs.items():
            stack = [torch.zeros(spec.shape, dtype=spec.dtype) if grad is None else grad[name] for grad in grads]
            found[f"{prefix}.{name}".lstrip(".")] = torch.stack(stack)
    return found


class Stack(nn.Module):
    """A user's model: layers of linear experts with biases, which share a pager of two slots."""

    def __init__(self, counts=(1, 2, 4), seed=0, top_k=1, **router):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.layers, pager = nn.Linear(WIDTH, WIDTH), nn.ModuleList(), None
        for count in counts:
            experts = pagemoe.PagedExperts(
                num_experts=count, hidden_size=WIDTH, kind="linear", bias=True, resident=2, pager=pager
            )
            self.layers.append(pagemoe.PagedMoE(experts, top_k=min(top_k, count), **router))
            pager = experts.pager

    def forward(self, x, labels):
        x = self.first(x)
        for layer in self.layers:
            x = x + layer(x)
        return nn.functional.cross_entropy(x, labels)


def rows(count, seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, WIDTH, generator=generator)
    return {"x": x, "labels": torch.randint(WIDTH, (count,), generator=generator)}
