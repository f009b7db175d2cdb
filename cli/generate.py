"""`pagemoe generate`."""

import json
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pagemoe.cli.options import (
    COUNT,
    PATH,
    Text,
    field_option,
    json_option,
    model_options,
    sampling_options,
    take_given,
)
from pagemoe.cli.output import Bars, note, result
from pagemoe.cli.ranks import expert_parallel_option, joined, refuse_on_ranks, report_ranks, timeout_option
from pagemoe.cli.replies import Printer, effort_for, think_option, write
from pagemoe.options import SamplingParams
from pagemoe.pager.errors import PagemoeError
from pagemoe.units import MIB

if TYPE_CHECKING:
    from pagemoe.experts.parallel import ParallelContext

_PROMPT_BYTES = 16 * MIB


@click.command("generate")
@click.option(
    "--prompt", type=Text(), help="The user's message, or with --raw the text to continue. By default, stdin."
)
@click.option("--prompt-file", type=PATH, metavar="FILE", help="Read the prompt from this file, or with - from stdin.")
@click.option("--system", type=Text(), help="A system message for the chat template.")
@click.option("--raw", is_flag=True, help="Do not apply the chat template.")
@field_option(SamplingParams, "max_new_tokens", COUNT, "The most tokens to generate.")
@think_option
@sampling_options
@click.option(
    "--record-routes", type=PATH, metavar="FILE", help="Save each decoded token's experts to a new .npy file."
)
@click.option("--report", type=PATH, metavar="FILE", help="Write an HTML page that shows what the pager did.")
@expert_parallel_option
@timeout_option
@model_options
@json_option
def command(prompt: str | None, prompt_file: Path | None, **options: Any) -> None:
    """Stream a reply to a prompt."""
    options["prompt"] = _prompt_from(prompt, prompt_file)
    with joined(options) as parallel:
        _generate(parallel, **options)


def _generate(
    parallel: "ParallelContext", source: str, prompt: str, system: str | None, raw: bool, as_json: bool, **options: Any
) -> None:
    from pagemoe.chat.prompts import Prompts
    from pagemoe.data.encoder import check_tokens
    from pagemoe.decode.warm_start import remember, warm_up
    from pagemoe.loader.build import ModelLoader
    from pagemoe.memory.needs import Workload
    from pagemoe.memory.plan import halvings
    from pagemoe.serving.generation import generate_text
    from pagemoe.tools.report.generation import write_generation_report
    from pagemoe.tools.report.page import check_target
    from pagemoe.tools.report.trace import Trace

    routes, report, think = options.pop("record_routes"), options.pop("report"), options.pop("think")
    refuse_on_ranks(parallel, "--record-routes" if routes else "--report", routes or report)
    if report and options["remote"]:
        raise PagemoeError("--report shows the local pager, which served experts bypass; leave out --remote")
    for path in filter(None, (routes, report)):  # first, so that a bad path costs no generation
        check_target(path, replace_report=path is report)
    sampling = SamplingParams(**take_given(SamplingParams, options))
    loader = ModelLoader(source, trainable=None, **options)
    parallel.place(loader.pager)
    parallel.agree({"SOURCE": loader.source.fingerprint()})
    tokenizer = loader.source.tokenizer()
    prompts, rendered = Prompts(tokenizer), None
    if prompts.has_template and not raw:
        rendered = prompts.first_turn(prompt, system, prompts.thinking(effort_for(think, prompts)))
    elif system is not None or think is not None:
        what = "a system prompt" if system is not None else "--think" if think else "--no-think"
        raise PagemoeError(f"{what} needs the chat template, which is not in use here")
    ids = prompts.encode(prompt if rendered is None else rendered, rendered=rendered is not None)
    check_tokens(tokenizer, loader.pager.cache.planner.trunk.vocabulary, ids)
    needed = len(ids) + sampling.max_new_tokens
    if needed > (context := options["max_context"] or needed):
        raise PagemoeError(f"the prompt and --max-new-tokens come to {needed} tokens; raise --max-context to that")
    shorter = [
        ({"max_context": len(ids) + new, "max_new_tokens": new}, Workload.generating(len(ids), len(ids) + new))
        for new in (sampling.max_new_tokens, *halvings(sampling.max_new_tokens, least=256))
    ]
    model = loader.build(Workload.generating(len(ids), context), shorter)
    with Bars() as bars:
        compiled = bars.phase("Compiling kernels")
        model.fused_decoding.prepare(model)
        compiled(1, 1)
        warm_up(model, bars.phase("Loading experts"))
        if model.graph_decoding.applies_to(model):
            captured = bars.phase("Capturing graphs")
            model.graph_decoding.prepare(model, watched=bool(routes or report))
            captured(1, 1)
    trace = Trace(model.pager) if routes or report else None
    with trace.watching() if trace else nullcontext():
        reply = parallel.lead(
            model, partial(generate_text, model, tokenizer, ids, sampling, Printer().show, rendered=rendered)
        )
    if reply is None:
        report_ranks(model.pager)
        return
    write("\n")
    if trace and routes:
        trace.save_routes(routes)
    if trace and report:
        write_generation_report(report, trace, reply, source=source, prompt=prompt)
        note(f"Wrote {report}")
    remember(loader.checkpoint, model.pager)
    decode = f", decode {reply.decode_tok_s:.1f} tok/s" if reply.decode_tok_s else ""
    note(f"{len(ids)} + {reply.generated} tokens: prefill {reply.prefill_tok_s:.1f} tok/s{decode}")
    values = {
        "text": reply.text,
        "reasoning": reply.reasoning,
        "token_ids": reply.tokens[len(ids) :],
        "prompt_tokens": len(ids),
    }
    speeds = {"prefill_tok_s": reply.prefill_tok_s, "decode_tok_s": reply.decode_tok_s}
    result(values | speeds | report_ranks(model.pager), None, as_json=as_json)


def _prompt_from(prompt: str | None, path: Path | None) -> str:
    """A file's or stdin's text is taken without its last line end."""
    if prompt is not None:
        if path is not None:
            raise click.UsageError("Give either --prompt or --prompt-file, not both.")
        return prompt
    if path is not None and str(path) != "-":
        with path.open("rb") as file:
            data = file.read(_PROMPT_BYTES + 1)
    else:
        unasked = path is None and (sys.stdin is None or sys.stdin.isatty())
        if not (data := b"" if unasked else sys.stdin.buffer.read(_PROMPT_BYTES + 1)):
            raise click.UsageError("Missing option '--prompt'; give that, --prompt-file, or text on stdin.")
    if len(data) > _PROMPT_BYTES:
        raise PagemoeError(f"the prompt is over {_PROMPT_BYTES // MIB} MiB")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeError:
        raise PagemoeError(f"{path or 'stdin'} is not Unicode text; save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n")
