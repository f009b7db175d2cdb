"""The manual names the whole public surface, its links resolve, and its examples run."""

import inspect
import re
import shlex
from pathlib import Path

import click
import pytest

import pagemoe
from pagemoe.checkpoint.folder import load_tokenizer
from pagemoe.cli.main import cli

ROOT = Path(__file__).resolve().parents[1]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
COMMANDS = {name: cli.get_command(click.Context(cli), name) for name in cli.list_commands(click.Context(cli))}
SHARED_SECTIONS = ("Conventions", "Model options")
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z0-9-]*")
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, language):
    return [code for kind, code in FENCE.findall(read(page)) if kind == language]


def sections(page):
    return dict(part.split("\n", 1) for part in re.split(r"^## ", read(page), flags=re.MULTILINE)[1:])


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def flags_of(command):
    return {flag for each in command.params for flag in each.opts + each.secondary_opts if flag.startswith("--")}


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_a_section_with_its_flags(name):
    parts = sections("docs/cli.md")
    text = "".join(parts[title] for title in (name, *SHARED_SECTIONS))
    assert flags_of(COMMANDS[name]) - set(FLAG.findall(text)) == set()


def test_the_cli_page_names_no_flag_that_does_not_exist():
    real = {"--help"}.union(*map(flags_of, (cli, *COMMANDS.values())))
    assert set(FLAG.findall(read("docs/cli.md"))) - real == set()


@pytest.mark.parametrize("name", pagemoe.__all__)
def test_each_public_name_has_a_section_with_its_arguments(name):
    text = sections("docs/api.md")[name]
    assert [p for p in inspect.signature(getattr(pagemoe, name)).parameters if f"`{p}`" not in text] == []


def test_the_readme_lists_every_page():
    assert [page for page in PAGES[1:] if f"]({page})" not in read("README.md")] == []


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", FENCE.sub("", read(page))):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@pytest.mark.parametrize("page", PAGES)
def test_the_commands_shown_parse(page):
    for code in blocks(page, "sh"):
        for line in re.findall(r"^(?:\.venv/bin/)?pagemoe (.*)", code.replace("\\\n", " "), re.MULTILINE):
            name, *arguments = shlex.split(line, comments=True)
            COMMANDS[name].make_context(name, arguments)


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    folder = pagemoe.create(tmp_path_factory.mktemp("docs") / "model", overrides={"num_hidden_layers": 2})
    tokenizer = load_tokenizer(folder)
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/trainers.md"])
def test_the_python_examples_run(page, chat_model, granite, tmp_path, monkeypatch):
    """The examples of a page build on each other, so they run in order and share their names."""
    monkeypatch.chdir(tmp_path)
    examples, names = blocks(page, "python"), {}
    assert examples
    for number, code in enumerate(examples, 1):
        exec(compile(code.replace(granite, chat_model.as_posix()), f"{page}, example {number}", "exec"), names)
