"""Tiny checkpoints laid out as published ones are, and a hub on loopback that serves folders."""

import contextlib
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import torch
import transformers
from safetensors.torch import load_file, save_file

from pagemoe.checkpoint.byte_tokenizer import byte_tokenizer
from support import EXPERTS, TOP_K, VOCABULARY

_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "moe_intermediate_size": 24,
    "num_experts": EXPERTS,
    "initializer_range": 0.1,
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_QWEN_TOWER |= {"num_position_embeddings": 4, "patch_size": 2, "deepstack_visual_indexes": []}
_SMALL_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION_MODELS = {
    "qwen3_vl_moe": {
        "vision_config": _QWEN_TOWER,
        "text_config": _TEXT | {"num_experts_per_tok": TOP_K, "rope_parameters": _ROPE | {"mrope_section": [4, 2, 2]}},
    },
    "qwen3_5_moe": {
        "vision_config": _QWEN_TOWER,
        "text_config": _TEXT
        | {"num_experts_per_tok": TOP_K, "shared_expert_intermediate_size": 16, "mtp_num_hidden_layers": 1}
        | {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
        | {"rope_parameters": _ROPE | {"mrope_section": [1, 1, 0], "partial_rotary_factor": 0.25}},
    },
    "gemma4": {
        "vision_config": _SMALL_TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4},
        "text_config": _TEXT
        | {"enable_moe_block": True, "top_k_experts": TOP_K, "intermediate_size": 16, "global_head_dim": 16}
        | {"hidden_size_per_layer_input": 0, "layer_types": ["sliding_attention", "full_attention"]},
    },
    "glm4v_moe": {
        "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
        | {"out_hidden_size": 32, "image_size": 4},
        "text_config": {k: v for k, v in _TEXT.items() if k != "num_experts"}
        | {"n_routed_experts": EXPERTS, "num_experts_per_tok": TOP_K, "intermediate_size": 16, "pad_token_id": 0}
        | {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}},
    },
}


def save_vision_model(folder, family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(VISION_MODELS[family])))
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    if family == "qwen3_5_moe":
        edit_tensors(folder, {"mtp.fc.weight": torch.randn(32, 64)})
    return folder


def load_published(folder):
    """In the class that the config names, with nothing missing."""
    stock = getattr(transformers, config_of(folder)["architectures"][0])
    model, report = stock.from_pretrained(
        folder, experts_implementation="eager", use_kernels=False, output_loading_info=True
    )
    assert not report["missing_keys"]
    return model


def save_adapter(stock, folder, **settings):
    """Made and saved by PEFT, with every trained value moved. Returns PEFT's model."""
    import peft

    torch.manual_seed(1)
    model = peft.get_peft_model(
        stock, peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "task_type": "CAUSAL_LM"} | settings)
    )
    with torch.no_grad():
        for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model


def tensors_of(folder):
    return {key: t.clone() for path in Path(folder).glob("*.safetensors") for key, t in load_file(path).items()}


def config_of(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def edit_tensors(folder, changes, name="model.safetensors"):
    """None removes a tensor."""
    tensors = {key: t.clone() for key, t in load_file(folder / name).items()} | changes
    save_file({key: t.contiguous() for key, t in tensors.items() if t is not None}, folder / name, {"format": "pt"})


def edit_config(folder, name="config.json", **changes):
    (folder / name).write_text(json.dumps(config_of(folder, name) | changes))


@dataclass
class Hub:
    commits: dict = field(default_factory=dict)  # a folder for each commit
    branches: dict = field(default_factory=dict)  # a commit for each repository and branch
    gated: set = field(default_factory=set)
    downloads: list = field(default_factory=list)  # the names of the files that were sent whole
    after_download: object = None
    honours_ranges: bool = True

    def publish(self, repository, folder, branch="main"):
        commit = hashlib.sha1(f"{repository}{len(self.commits)}".encode()).hexdigest()
        self.commits[commit] = Path(folder)
        self.branches[repository, branch] = self.branches[repository, commit] = commit
        return commit

    @property
    def shards_downloaded(self):
        return [name for name in self.downloads if name.endswith(".safetensors")]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        match = re.fullmatch(
            r"(?:/api/models|(?:/api)?/datasets)?/([^/]+/[^/]+)(?:/(revision|tree|resolve|paths-info)/([^/]+)/?(.*))?",
            path,
        )
        repository, route, revision, name = match.groups() if match else (None,) * 4
        if (repository, "main") not in hub.branches:
            return self.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        if (commit := hub.branches.get((repository, revision or "main"))) is None:
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        folder = hub.commits[commit]
        files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
        if route in ("tree", "paths-info"):
            if route == "paths-info":
                asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
                found = filter(Path.exists, (folder / each for each in asked))
            elif not (folder / name).is_dir():
                return self.reply(404, headers={"X-Error-Code": "EntryNotFound"})
            else:
                found = (folder / name).glob("*" if "recursive=false" in self.path.lower() else "**/*")
            return self.reply(200, json.dumps([_entry(folder, path) for path in found]).encode())
        if route != "resolve":
            about = {"id": repository, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.reply(200, json.dumps(about).encode())
        if repository in hub.gated:
            return self.reply(401, headers={"X-Error-Code": "GatedRepo"})
        if name not in files:
            return self.reply(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self.send_file(hub, files[name], commit)

    def do_HEAD(self):
        self.do_GET()

    def do_POST(self):
        self.do_GET()

    def send_file(self, hub, path, commit):
        data, headers = path.read_bytes(), {"X-Repo-Commit": commit, "ETag": f'"{_tag(path)}"'}
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if span and hub.honours_ranges:
            start, stop = int(span[1]), min(int(span[2]) + 1, len(data))
            return self.reply(206, data[start:stop], {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"})
        if self.command == "GET" and not span:
            hub.downloads.append(path.name)
            if hub.after_download:
                hub.after_download()
        return self.reply(200, data, headers)

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(b"" if self.command == "HEAD" else body)


def _entry(folder, path):
    kind, oid = ("file", _tag(path)) if path.is_file() else ("directory", "0")
    return {"type": kind, "path": path.relative_to(folder).as_posix(), "size": path.stat().st_size, "oid": oid}


def _tag(path):
    return hashlib.sha1(path.read_bytes()).hexdigest()


@contextlib.contextmanager
def local_hub(monkeypatch, cache):
    """Points the hub's client at a server on loopback, with an empty cache and no token."""
    from huggingface_hub import constants, hf_api

    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.hub, address = Hub(), f"http://127.0.0.1:{server.server_port}"
    settings = {"ENDPOINT": address, "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True}
    settings["HUGGINGFACE_CO_URL_TEMPLATE"] = address + "/{repo_id}/resolve/{revision}/{filename}"
    for name, value in (settings | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True, "HF_HUB_DISABLE_TELEMETRY": True}).items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", address)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server.hub
    finally:
        server.shutdown()
        server.server_close()
