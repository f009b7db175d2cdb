"""The public surface as a user meets it: a dict from each thing's name to the promises that it makes.

It is observed through `pagemoe`'s exports, the command line and HTTP alone, so it can describe any release.
"""

import contextlib
import dataclasses
import inspect
import json
import math
import operator
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import click
import httpx
import torch
import transformers
from prometheus_client.parser import text_string_to_metric_families
from serving_support import user, with_template
from training_support import TEXT, cli, metrics_of, text_file, train_words

import pagemoe
from pagemoe.cli.main import cli as root_command
from support import token_batch

_STILL_HOLDS = {  # given the old promise and the new one. Any other must stay equal
    "choices": lambda old, new: new is None or set(old) <= set(new),
    "includes": lambda old, new: set(old) <= set(new or ()),
    "required": lambda old, new: set(old) >= set(new or ()),
    "lowest": lambda old, new: new is None or (old is not None and new <= old),
    "highest": lambda old, new: new is None or (old is not None and new >= old),
}


def broken_promises(record, found):
    """What a program that was written against `record` would miss in `found`."""
    broken = [f"{name} is gone" for name in record if name not in found]
    for name in record.keys() & found.keys():
        for key, old in record[name].items():
            if not _STILL_HOLDS.get(key, operator.eq)(old, new := found[name].get(key)):
                broken.append(f"{name}: {key} was {old!r}, and is {new!r}")
    return sorted(broken)


# Python

_OPTIMIZER = "step() zero_grad() state_dict load_state_dict param_groups grad_norm"
_PAGER = "stats() grad() close()"
_MEMBERS = {  # as docs/api.md lists them. Those with brackets have arguments of our own, not torch's
    "model": "pager save_pretrained() generate state_dict requires_grad_ device",
    "model.pager": _PAGER,
    "output": "loss logits aux_loss",
    "stats": "slots peak_resident hits misses hit_rate prefetched prefetch_hits bytes_read bytes_written"
    " stall_seconds link_seconds",
    "PagedAdamW": _OPTIMIZER,
    "PagedAdafactor": _OPTIMIZER,
    "Trainer": "__call__ backward() step() train_step() save() load() close() steps optimizer",
    "step result": "loss grad_norm lr skipped",
    "PagedExperts": "forward() pager to",
    "PagedExperts.pager": _PAGER,
    "PagedMoE": "forward() balance_loss() z_loss() dropped pager",
    "distribute result": "rank size data_rank data_size share() held() lane_counts()",
    "lane counts": "total local padded dropped",
    "RemoteExpert": "forward()",
    "RemoteMixture": "forward() omitted omitted_backward",
}
_KINDS = {
    "boolean": bool,
    "integer": int,
    "float": float,
    "string": str,
    "list": list,
    "object": dict,
    "tensor": torch.Tensor,
}


def _kind(value):
    """A null, or an object of a class that is not public, promises only to be there."""
    return next(({"kind": name} for name, kind in _KINDS.items() if isinstance(value, kind)), {})


def signature_of(name, function):
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    found = {f"{name}()": {"required": [p.name for p in named if p.default is p.empty]}}
    for position, parameter in enumerate(named):
        promises = found[f"{name}({parameter.name})"] = {}
        if parameter.kind is not parameter.POSITIONAL_ONLY:
            promises["keyword"] = True
        if parameter.kind is not parameter.KEYWORD_ONLY:
            promises["position"] = position
        if parameter.default is not parameter.empty:
            promises["default"] = repr(parameter.default)
    return found


def python_surface(source, _folder):
    found, bases = {}, {"Module": torch.nn.Module, "Optimizer": torch.optim.Optimizer}
    for name in pagemoe.__all__:
        export = getattr(pagemoe, name)
        found |= signature_of(name, export)
        if inspect.isclass(export):
            found[f"class {name}"] = {"includes": [key for key, base in bases.items() if issubclass(export, base)]}
        if dataclasses.is_dataclass(export):
            found[f"fields of {name}"] = {"includes": list(dataclasses.asdict(export()))}
    with contextlib.ExitStack() as stack:
        objects = _live_objects(source, stack)
        found["dict(stats)"] = {"includes": list(dict(objects["stats"]))}
        for owner, members in _MEMBERS.items():
            for member in members.split():
                name = member.removesuffix("()")
                if (value := getattr(objects[owner], name, _MEMBERS)) is not _MEMBERS:
                    found[f"{owner}.{name}"] = {"kind": "method"} if inspect.ismethod(value) else _kind(value)
                    found |= signature_of(f"{owner}.{name}", value) if member != name else {}
    return found


def _live_objects(source, stack):
    model = pagemoe.build_paged(source, "cpu", resident=3)
    stack.callback(model.pager.close)
    objects = {"model": model, "model.pager": model.pager}
    for name in ("PagedAdamW", "PagedAdafactor"):
        objects[name] = optimizer = getattr(pagemoe, name)(model.train(), lr=0.01, max_grad_norm=1.0)
        model(**token_batch()).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    objects["Trainer"] = trainer = pagemoe.Trainer(model)
    objects |= {"step result": trainer.train_step([token_batch()]), "stats": model.pager.stats()}
    objects["output"] = model(**token_batch(), output_router_logits=True)

    experts = pagemoe.PagedExperts(num_experts=3, hidden_size=4, intermediate_size=5, resident=2)
    stack.callback(experts.pager.close)
    moe = pagemoe.PagedMoE(experts, top_k=2)
    ranks = pagemoe.distribute(moe)
    stack.callback(torch.distributed.destroy_process_group)
    moe(torch.ones(2, 4))
    objects |= {"PagedExperts": experts, "PagedExperts.pager": experts.pager, "PagedMoE": moe}
    objects |= {"distribute result": ranks, "lane counts": ranks.lane_counts(experts)}

    port = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
    remote = pagemoe.RemoteExpert("0.0", f"127.0.0.1:{port}")
    return objects | {"RemoteExpert": remote, "RemoteMixture": pagemoe.RemoteMixture([remote])}


# The command line


def flags_of(name, command):
    found, required, position = {}, [], 0
    for parameter in command.params:
        info, spellings = parameter.to_info_dict(), [*parameter.opts, *parameter.secondary_opts]
        if isinstance(parameter, click.Argument):
            spellings, position = [f"<{position}>"], position + 1
        required += spellings[:1] * parameter.required
        promises = _values_of(info["type"]) | {"default": repr(info["default"])}
        promises |= {key: info[key] for key in ("multiple", "envvar") if info[key]}
        found |= {f"{name} {spelling}": promises for spelling in spellings}
    return {name: {"required": required}} | found


def _values_of(info):
    kind = info["name"].removesuffix(" range")
    if kind == "choice":
        return {"type": "text", "choices": list(info["choices"])}
    if kind not in ("integer", "float"):
        return {"type": kind}
    ends = {}
    for key, end, inward in (("lowest", "min", 1), ("highest", "max", -1)):
        ends[key] = value = info.get(end)
        if value is not None and info[f"{end}_open"]:
            ends[key] = value + inward if kind == "integer" else math.nextafter(value, inward * math.inf)
    return {"type": kind} | ends


def flag_surface(_source, _folder):
    found, context = flags_of("pagemoe", root_command), click.Context(root_command)
    for name in root_command.list_commands(context):
        found |= flags_of(name, root_command.get_command(context, name))
        found |= {f"{name} {flag}": {"status": cli(name, flag).status} for flag in ("-h", "--help")}
    return found


_CONSTANTS = {"object", "type", "code", "role", "finish_reason", "status", "kind", "base_weights"}


def keys_of(name, *values):
    """Every path into these JSON values. Clients branch on the strings under some keys, so those are kept too."""
    found = {}

    def visit(path, key, value):
        promises = found.setdefault(path, {})
        promises |= {"kind": "number"} if type(value) in (int, float) else _kind(value)
        if isinstance(value, dict):
            for inner, item in value.items():
                visit(f"{path}.{inner}", inner, item)
        elif isinstance(value, list):
            for item in value:
                visit(f"{path}[]", key, item)
        elif key in _CONSTANTS and isinstance(value, str):
            promises["includes"] = sorted({*promises.get("includes", ()), value})

    for value in values:
        visit(f"{name} $", None, value)
    return found


def json_surface(source, folder):
    data, run, store, cpu = text_file(folder, TEXT * 3), folder / "run", folder / "store", ("--device", "cpu")
    commands = {
        "create": ("create", folder / "created", "--layers", 1),
        "build": ("build", source, "--resident", 3, *cpu),
        "build --out": ("build", folder / "created", "--out", store, "--quant", "int8", *cpu),
        "generate": ("generate", source, "--prompt", "Hi", "--max-new-tokens", 3, *cpu),
        "train": train_words(source, data, run, "--steps", 1, "--val-split", 0.02),
        "eval": ("eval", run, "--data", text_file(folder, TEXT[:40], "short.txt"), "--seq-len", 8, *cpu),
        "export": ("export", run, "--out", folder / "exported", *cpu),
        "export STORE": ("export", store, "--out", folder / "dense", *cpu),
        "verify": ("verify", run),
        "verify STORE": ("verify", store),
        "report": ("report", run),
        "demo": ("demo", "--data", data, "--out", folder / "demo", "--steps", 1, *cpu),
    }
    found = {}
    for name, words in commands.items():
        found |= keys_of(name, cli(*words, "--json").json)
    for kind in ("loss", "val_loss", "saved_bytes"):
        found |= keys_of(f"metrics.jsonl, with {kind}", *(line for line in metrics_of(run) if kind in line))
    return found


# HTTP

_KEY, _CALL_TOKEN = "sesame", 257
_CALL = '<think>Hm.</think><tool_call>{"name": "now", "arguments": {"zone": "UTC"}}</tool_call>'
_TOOLS = [{"type": "function", "function": {"name": "now"}}]
_BODIES = {
    "/v1/chat/completions": {"messages": user("Hi"), "max_tokens": 2, "seed": 0},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 2, "seed": 0},
}
_SHARED_OPTIONS = {
    "model": "tiny",
    "n": 2,
    "stop": ["."],
    "temperature": 0.5,
    "top_p": 0.9,
    "top_k": 5,
    "min_p": 0.1,
    "repetition_penalty": 1.1,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.5,
    "logit_bias": {"97": 1},
    "user": "someone",
    "metadata": {"a": "b"},
    "store": False,
    "service_tier": "auto",
    "prediction": {"type": "content", "content": "a"},
    "safety_identifier": "someone",
    "prompt_cache_key": "key",
    "prompt_cache_options": {},
    "prompt_cache_retention": "24h",
}
_OWN_OPTIONS = {
    "/v1/chat/completions": {
        "messages": [{"role": "developer", "content": [{"type": "text", "text": "Hi"}]}],
        "max_completion_tokens": 2,
        "tools": _TOOLS,
        "tool_choice": "none",
        "parallel_tool_calls": False,
        "reasoning_effort": "low",
        "chat_template_kwargs": {"mood": "calm"},
    },
    "/v1/completions": {"prompt": [[1, 2], "Hi"], "echo": True},
}


def http_surface(source, folder):
    """One token of this model's spells a thought and a tool call, so `logit_bias` can ask for them."""
    model = with_template(source, folder / "talker")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens([_CALL])
    tokenizer.chat_template += "{{ reasoning_effort }}"
    tokenizer.save_pretrained(model)
    assert tokenizer.encode(_CALL) == [_CALL_TOKEN]
    flags = ("--port", 0, "--name", "tiny", "--api-key", _KEY, "--max-context", 256, "--device", "cpu")
    return _while_serving(_ask_every_route, model, *flags)


def _while_serving(visit, *words):
    """`pagemoe serve` takes this thread, since it handles signals, and `visit(client)` takes another."""
    ended, ours = threading.Event(), sys.stdout

    def client():
        try:
            while sys.stdout is ours or not sys.stdout.getvalue().endswith("/v1\n"):
                if ended.wait(0.01):
                    return None
            url, headers = sys.stdout.getvalue().split()[-1].removesuffix("/v1"), {"Authorization": f"Bearer {_KEY}"}
            with httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as http:
                return visit(http)
        finally:
            signal.raise_signal(signal.SIGTERM)

    previous = signal.signal(signal.SIGTERM, lambda *_: None)  # in case the server has already gone
    try:
        with ThreadPoolExecutor(1) as thread:
            visited = thread.submit(client)
            try:
                outcome = cli("serve", *words)
            finally:
                ended.set()
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert outcome.status == 128 + signal.SIGTERM, outcome.err
    return visited.result()


def _answer(name, response):
    kind = response.headers["content-type"].partition(";")[0]
    found = {name: {"status": response.status_code, "content type": kind}}
    if kind == "text/event-stream":
        *chunks, found[name]["last event"] = (e.removeprefix("data: ") for e in response.text.strip().split("\n\n"))
        return found | keys_of(name, *map(json.loads, chunks))
    return found | keys_of(name, response.json()) if kind == "application/json" else found


def _ask_every_route(http):
    found, stream = {}, {"stream": True, "stream_options": {"include_usage": True}}
    calling = {"tools": _TOOLS, "max_tokens": 1, "logit_bias": {str(_CALL_TOKEN): 100}}
    for path, body in _BODIES.items():
        long = {"prompt": "a" * 999} if "prompt" in body else {"messages": user("a" * 999)}
        cases = {"": {}, ", streamed": stream, ", too long": long, ", wrong model": {"model": "other"}}
        cases |= {", with a call": calling, ", with a call, streamed": calling | stream} if "chat" in path else {}
        for case, changes in cases.items():
            found |= _answer(f"POST {path}{case}", http.post(path, json=body | changes))
        for option, value in (_SHARED_OPTIONS | _OWN_OPTIONS[path]).items():
            found[f"POST {path} {option}"] = {"status": http.post(path, json=body | {option: value}).status_code}
    for path in ("/health", "/v1/models", "/v1/models/tiny", "/v1/models/other", "/metrics"):
        found |= _answer(f"GET {path}", http.get(path))
        found |= _answer(f"GET {path}, wrong key", http.get(path, headers={"Authorization": "Bearer other"}))
    for family in text_string_to_metric_families(http.get("/metrics").text):
        for sample in family.samples:
            if sample.name.startswith("pagemoe_") and not sample.name.endswith("_created"):  # the library adds those
                found[f"metric {sample.name}"] = {"type": family.type, "includes": sorted(sample.labels)}
    return found


PARTS = {"python": python_surface, "flags": flag_surface, "json": json_surface, "http": http_surface}
