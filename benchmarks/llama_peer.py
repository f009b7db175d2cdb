"""The llama.cpp side of cpu_speed.py, run by a Python that has llama-cpp-python. It prints one JSON line.

llama_peer.py generate MODEL.gguf NEW_TOKENS PROMPT_ID...
llama_peer.py quantise MODEL.gguf OUT.gguf Q8_0|Q4_0
"""

import ctypes
import itertools
import json
import os
import sys
import time
from pathlib import Path


def peak_rss_mib() -> int:
    """Of this program alone. `ru_maxrss` would start from that of the process that holds the rest of the RAM."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) >> 10


def generate(path: str, count: str, *prompt: str) -> dict[str, float]:
    import llama_cpp

    threads = os.cpu_count()
    model = llama_cpp.Llama(path, n_ctx=1024, n_threads=threads, n_threads_batch=threads, verbose=False)
    start = time.perf_counter()
    times = [time.perf_counter() for _ in itertools.islice(model.generate(list(map(int, prompt)), temp=0), int(count))]
    return {
        "prefill_tok_s": len(prompt) / (times[0] - start),
        "decode_tok_s": (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else 0.0,
        "peak_rss_mib": peak_rss_mib(),
    }


def quantise(source: str, target: str, kind: str) -> dict[str, float]:
    import llama_cpp

    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(settings)):
        sys.exit(f"llama.cpp could not quantise {source}")
    return {}


if __name__ == "__main__":
    print(json.dumps({"generate": generate, "quantise": quantise}[sys.argv[1]](*sys.argv[2:])))
