"""The package as a user installs it, and the direction of its imports."""

import ast
import json
import os
import shutil
import site
import subprocess
import sys
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = {"engine": "pagemoe", "pager": "pagemoe/pager", "cli": "pagemoe/cli"}
OFFLINE = ("--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir")


def sources(root, folder, suffixes=(".py",)):
    return sorted(path for path in (root / folder).rglob("*") if path.suffix in suffixes)


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))}
    environment |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "GIT_CONFIG_GLOBAL": os.devnull}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, encoding="utf-8", timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_of_checkout(folder):
    """Building leaves files beside the source, so it never happens in the checkout."""
    for name in PACKAGES:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    tree = copy_of_checkout(tmp_path_factory.mktemp("wheel"))
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", "dist", ".", cwd=tree)
    return next((tree / "dist").glob("pagemoe-*.whl"))


@pytest.fixture
def git_url(tmp_path):
    tree = copy_of_checkout(tmp_path / "repository")
    run("git", "init", cwd=tree)
    run("git", "add", ".", cwd=tree)
    run("git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", "commit", "-m", "Add all", cwd=tree)
    return f"git+{tree.as_uri()}"


def new_environment(folder):
    """It borrows this environment's dependencies, but not the .pth file that finds the editable pagemoe."""
    venv.create(folder, symlinks=os.name != "nt")
    programs = folder / ("Scripts" if os.name == "nt" else "bin")
    packages = run(programs / "python", "-c", "import sysconfig; print(sysconfig.get_path('purelib'))", cwd=folder)
    Path(packages.strip(), "borrowed.pth").write_text("\n".join(site.getsitepackages()) + "\n")
    return programs


@pytest.mark.install
def test_the_wheel_holds_every_source_file_and_nothing_else(wheel):
    expected = {
        f"{package}/{path.relative_to(ROOT / folder).as_posix()}"
        for folder, package in PACKAGES.items()
        for path in sources(ROOT, folder, (".py", ".typed", ".html"))
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


@pytest.mark.install
@pytest.mark.parametrize(("origin", "command"), [("wheel", ["python", "-m", "pagemoe"]), ("git_url", ["pagemoe"])])
def test_the_installed_demo_runs_beside_a_users_own_modules(origin, command, request, tmp_path):
    environment, project = tmp_path / "environment", tmp_path / "project"
    programs = new_environment(environment)
    project.mkdir()
    for name in PACKAGES:
        (project / f"{name}.py").write_text(f"raise SystemExit('imported the {name}.py of the user')\n")
    package = request.getfixturevalue(origin)
    run(programs / "python", "-m", "pip", "install", *OFFLINE, "--ignore-installed", package, cwd=project)

    where = "import pagemoe.cli, pagemoe.pager; print(pagemoe.__file__, *pagemoe.cli.__path__, *pagemoe.pager.__path__"
    places = run(programs / "python", "-c", where + ", sep='\\n')", cwd=project).splitlines()
    assert [Path(place).resolve().is_relative_to(environment.resolve()) for place in places] == [True] * 3

    if origin == "git_url":  # it has the wheel's files, and compiling the demo's kernels again would be slow
        assert "demo" in run(programs / command[0], "--help", cwd=project)
        return
    output = run(programs / command[0], *command[1:], "demo", "--steps", "3", "--json", cwd=project)
    summary = json.loads(output.splitlines()[-1])
    assert summary["step"] == 3
    assert summary["val_loss"] < summary["initial_val_loss"]
    assert (project / summary["run"] / "pagemoe-run.json").exists()


@pytest.mark.skipif(os.name != "posix", reason="the scripts need bash")
def test_the_demo_installs_no_development_tool_and_the_tests_add_them(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / ".venv/bin").mkdir(parents=True)
    for name in ("python", "pagemoe"):
        (tmp_path / ".venv/bin" / name).write_text('#!/bin/sh\necho "$@" >>calls\n')
        (tmp_path / ".venv/bin" / name).chmod(0o755)

    def installed_by(script):
        (tmp_path / "calls").write_text("")
        run("bash", f"scripts/{script}", cwd=tmp_path)
        return [line.split()[-1] for line in (tmp_path / "calls").read_text().splitlines() if "--editable" in line]

    assert [installed_by(name) for name in ("demo", "demo", "test", "demo", "test")] == [["."], [], [".[dev]"], [], []]
    (tmp_path / "pyproject.toml").write_text("changed")
    assert [installed_by(name) for name in ("demo", "setup")] == [["."], [".[dev]"]]


def test_pyproject_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(module_parts(folder, path)[:-1]) for folder in PACKAGES for path in sources(ROOT, folder)}
    assert set(listed) == found


def module_parts(folder, path):
    return [*PACKAGES[folder].split("/"), *path.relative_to(ROOT / folder).with_suffix("").parts]


def imports_in(folder):
    """Each file with each dotted name that it imports, inside functions too."""
    for path in sources(ROOT, folder):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = module_parts(folder, path)[: -node.level] + ([node.module] if node.module else [])
                yield from ((path, ".".join([*base, alias.name])) for alias in node.names)


def within(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def test_the_pager_imports_neither_the_engine_nor_transformers():
    upward = [
        (path.name, name)
        for path, name in imports_in("pager")
        if within(name, "pagemoe", "transformers") and not within(name, "pagemoe.pager")
    ]
    assert upward == []


def test_the_engine_imports_the_cli_only_to_run_as_a_module():
    importers = {path for path, name in imports_in("engine") if within(name, "pagemoe.cli", "click", "rich")}
    assert importers == {ROOT / "engine" / "__main__.py"}
