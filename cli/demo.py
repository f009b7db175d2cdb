"""`pagemoe demo`."""

import itertools
import shlex
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pagemoe.cli import train
from pagemoe.cli.options import COUNT, PATH, SEED, ListCommand, data_option, json_option
from pagemoe.cli.output import note, report_pager, result
from pagemoe.cli.replies import write
from pagemoe.options import SamplingParams

if TYPE_CHECKING:
    from pagemoe.loader.model import PagedCausalLM

_PROMPT = "The "


@click.command("demo", cls=ListCommand)
@data_option(required=False, help="Text to learn. By default, the documentation that ships with Python.")
@click.option(
    "--out", type=PATH, metavar="DIR", help="A new folder for the model and its run. By default, in weights/."
)
@click.option("--steps", type=COUNT, default=300, help="Optimiser steps.")
@click.option("--seed", type=SEED, default=0, help="Of the weights, the data order and the samples.")
@click.option("--device", default="auto", help="auto, cpu, cuda or cuda:N.")
@click.option("--resident", default="25%", metavar="N|P%", help="Experts on the device.")
@json_option
def command(data: tuple[Path, ...], out: Path | None, steps: int, seed: int, as_json: bool, **options: Any) -> int:
    """Create a character model, train it with most experts on disk, and print text from before and after."""
    from pagemoe.checkpoint.writing import new_folder
    from pagemoe.loader.build import build_paged
    from pagemoe.models.creation import create
    from pagemoe.tools.demo_text import python_prose
    from pagemoe.tools.report.training import REPORT_FILE, write_training_report
    from pagemoe.training.setup import TrainingRequest, TrainingSetup

    def request(folder: Path) -> TrainingRequest:
        settings = {"steps": steps, "batch_size": 12, "seq_len": 64, "val_split": 0.05, "seed": seed}
        paths = data or (folder / "text.txt",)
        return TrainingRequest(
            source=folder / "model", data=paths, out=folder / "run", settings=settings, model_options=options
        )

    names = (Path("weights", "demo" if number == 1 else f"demo-{number}") for number in itertools.count(1))
    out = out or next(path for path in names if not path.exists())
    with new_folder(out) as draft:
        create(draft / "model", seed=seed)
        if not data:
            (draft / "text.txt").write_text(python_prose(), encoding="utf-8")
        TrainingSetup(
            request(draft), lambda _: lambda *_: None
        )  # if the data or a flag is refused, nothing is left behind
    untrained = build_paged(out / "model", **options)
    before = _sample("Before training:", untrained, seed)
    untrained.pager.close()
    loop, summary, status = train.run(request(out))
    click.echo(train.describe(summary, out / "run"))
    after = _sample("\nAfter training:", loop.model.eval(), seed)
    values = (
        vars(summary) | report_pager(loop.model.pager) | {"before": before, "after": after, "run": str(out / "run")}
    )
    program = "pagemoe" if shutil.which("pagemoe") else str(Path(sys.executable).with_name("pagemoe"))
    note(f"Try: {shlex.join([program, 'generate', str(out / 'run'), '--prompt', _PROMPT, '--temperature', '0.7'])}")
    write_training_report(out / "run", out / "run" / REPORT_FILE)
    note(f"Open {out / 'run' / REPORT_FILE} in a browser to see the loss, the speed and each expert's use")
    result(values, None, as_json=as_json)
    return status


def _sample(title: str, model: "PagedCausalLM", seed: int) -> str:
    from pagemoe.chat.prompts import Prompts
    from pagemoe.checkpoint.folder import load_tokenizer
    from pagemoe.serving.generation import generate_text

    def show(text: object) -> None:  # an untrained model emits control characters, which a terminal would obey
        if isinstance(text, str):
            write("".join(c if c.isprintable() or c == "\n" else "?" for c in text))

    tokenizer = load_tokenizer(Path(model.name_or_path))
    sampling = SamplingParams(max_new_tokens=200, temperature=0.7, seed=seed)
    show(f"{title}\n{_PROMPT}")
    text = generate_text(model, tokenizer, Prompts(tokenizer).encode(_PROMPT, rendered=False), sampling, show).text
    show("\n\n")
    return _PROMPT + text
