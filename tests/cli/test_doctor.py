"""`pagemoe doctor` says what passed, what fell back and what failed, and names no folder of the user's."""

import json

import pytest
import torch
from training_support import cli

from pagemoe.kernels.selfcheck import Check
from pagemoe.tools import doctor, rates
from pagemoe.training.adafactor import AdafactorRule


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    monkeypatch.setattr(rates, "MOST_SAMPLE_BYTES", 8 << 20)


def test_a_sound_machine_passes_and_nothing_is_left_behind(tmp_path):
    report = cli("doctor", "--device", "cpu", "--workdir", tmp_path, "--json").json
    statuses = {check["name"]: check["status"] for check in report["checks"]}
    assert report["ok"] and statuses.pop("link") == "skipped" and set(statuses.values()) == {"passed"}
    assert {"disk", "memory", "generation", "training", "save and resume"} <= statuses.keys()
    assert "gated delta net" in json.dumps(report) and report["machine"]["versions"]["torch"] == torch.__version__
    assert not list(tmp_path.iterdir())


def test_a_wrong_step_a_fallback_and_an_error_are_each_reported(tmp_path, monkeypatch):
    folder, update = tmp_path / "my work", AdafactorRule.update

    def doubled_when_paged(rule, changes, group):
        update(rule, changes, group | {"lr": group["lr"] * (2 if models[-1].pager.stats().slots == 6 else 1)})

    def slow(*_):
        with Check("the kernel"):
            raise RuntimeError("no compiler at /opt/some one/bin/gcc or C:\\Users\\Some One\\cl.exe")
        return 1e9

    def broken(*_):
        raise OSError(f"no room in {folder}")

    models, build = [], doctor.build_paged
    monkeypatch.setattr(doctor, "build_paged", lambda *a, **k: models.append(build(*a, **k)) or models[-1])
    monkeypatch.setattr(AdafactorRule, "update", doubled_when_paged)
    monkeypatch.setattr(rates, "stream_rate", slow)
    monkeypatch.setattr(rates, "disk_rate", broken)
    done = cli("doctor", "--device", "cpu", "--workdir", folder, "--json")
    report = json.loads(done.out)
    checks = {check["name"]: check for check in report["checks"]}
    assert done.status == 1
    assert not report["ok"] and [name for name, check in checks.items() if not check["ok"]] == ["disk", "training"]
    assert checks["memory"]["status"] == "fell back" and "no compiler at <path>" in checks["memory"]["detail"]
    assert checks["disk"]["detail"] == "OSError: no room in <path>"
    assert not any(word in json.dumps(report).lower() for word in (str(tmp_path), 'work"', "some one"))


@pytest.mark.stand_in
def test_a_gpu_is_held_to_the_cpus_results_and_says_why_it_falls_back(tmp_path, monkeypatch):
    monkeypatch.setenv("PAGEMOE_TRITON", "0")
    report = cli("doctor", "--device", "cuda", "--workdir", tmp_path, "--json").json
    checks = {check["name"]: check for check in report["checks"]}
    assert report["ok"] and checks["link"]["status"] == "passed" and report["machine"]["gpu"]["name"]
    assert checks["generation"]["status"] == checks["training"]["status"] == "fell back"
    assert "PAGEMOE_TRITON" in checks["generation"]["detail"]
