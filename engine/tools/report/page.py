"""The page around the charts. Every string reaches it through the template's escaping, and it runs no script."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2

from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.files import replace_file
from pagemoe.tools.report.charts import Chart, HeatMap

_SIGNATURE = b'<!DOCTYPE html>\n<meta name="generator" content="pagemoe">'


def check_target(path: Path, *, replace_report: bool) -> None:
    """Raise unless `path` can be written. The only file that may be replaced is an earlier report."""
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise PagemoeError(f"cannot write {path}: {path.parent} is not a folder that can be written to")
    if not path.exists():
        return
    if replace_report and path.is_file():
        with path.open("rb") as file:
            if file.read(len(_SIGNATURE)) == _SIGNATURE:
                return
    raise PagemoeError(f"{path} already exists; choose another name or remove it")


def write_page(
    path: Path, *, title: str, facts: Mapping[str, str], figures: Sequence[Chart | HeatMap], texts: Mapping[str, str]
) -> None:
    check_target(path, replace_report=True)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("page.html").render(title=title, facts=facts, figures=figures, texts=texts)
    replace_file(path, page.encode("utf-8", "backslashreplace"))  # a file name need not be Unicode
