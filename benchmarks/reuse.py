"""How much of a second turn comes from the prefix cache, on models with sliding windows or recurrent states.

The models are those of peak_memory.py, with their families' real chat templates, which are read from TRL.
"""

import argparse
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics

from common import print_table, run_cases, scratch
from peak_memory import write_model

from pagemoe.options import SamplingParams
from pagemoe.serving.service import Service

TEMPLATES = {
    "qwen3_5_moe_text": "qwen3_5_think",
    "gemma4_text": "gemma4",
    "nemotron_h": "nemotron_3_nano",
    "gpt_oss": "gptoss",
    "lfm2_moe": "lfm2",
}


def _ask(service: Service, *texts: str) -> tuple[int, int]:
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    prompt = service.prompts.encode(service.prompts.render(messages), rendered=True)
    sequence = service.new_sequence(prompt, SamplingParams(max_new_tokens=1, temperature=0), lambda _: None)
    service.scheduler.submit([sequence])
    service.scheduler.finish(sequence)
    return len(prompt), sequence.reused


def turns(options: argparse.Namespace) -> None:
    """A long first message, a short reply and a short second message. A token is a byte."""
    spec, rows = find_spec("trl"), []
    assert spec is not None and spec.origin is not None, "pip install trl"
    question = " ".join(topics["execmodel"].split())[: options.length]
    for kind, name in TEMPLATES.items():
        with scratch() as folder:
            template = Path(spec.origin).parent / "chat_templates" / f"{name}.jinja"
            (write_model(kind, folder) / "chat_template.jinja").write_bytes(template.read_bytes())
            service = Service(str(folder), device="cpu", max_context=4096)
            first, _ = _ask(service, question)
            second, reused = _ask(service, question, "It is about names and their scopes.", "Say more.")
            rows.append((kind, first, second, reused, reused / second))
            service.model.pager.close()
    print_table(("Model", "First prompt", "Second prompt", "Reused", "Share"), rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=1200, help="of the first message")
    run_cases(parser, turns)
