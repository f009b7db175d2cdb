"""The public surface may only grow: whatever a release offered is still there, and means the same."""

import json
from pathlib import Path

import click
import pytest
from surface_support import PARTS, broken_promises, flags_of, keys_of, signature_of

RELEASES = Path(__file__).parent / "fixtures/surface"


@pytest.mark.parametrize("part", PARTS)
def test_every_promise_of_every_release_is_kept(tiny, tmp_path, part):
    found, records = PARTS[part](tiny, tmp_path), sorted(RELEASES.glob("*.json"))
    assert records
    for record in records:
        broken = broken_promises(json.loads(record.read_text())[part], found)
        assert not broken, "\n".join([f"since {record.stem}:", *broken])


@pytest.mark.parametrize(
    ("function", "breaks"),
    [
        (lambda a, b=1, *, c=2, d=3: None, False),
        (lambda a=0, b=1, c=2: None, False),
        (lambda a, b=1: None, True),
        (lambda a, b=1, *, c=3: None, True),
        (lambda a, *, b=1, c=2: None, True),
        (lambda a, /, b=1, *, c=2: None, True),
        (lambda a, d=0, b=1, *, c=2: None, True),
        (lambda a, b=1, *, c=2, d: None, True),
    ],
)
def test_a_signature_may_only_gain_optional_arguments(function, breaks):
    record = signature_of("f", lambda a, b=1, *, c=2: None)
    assert bool(broken_promises(record, signature_of("f", function))) == breaks


@pytest.mark.parametrize(
    ("old", "new", "breaks"),
    [
        ({"type": click.Choice("ab")}, {"type": click.Choice("abc")}, False),
        ({"type": click.IntRange(1, 4)}, {"type": click.IntRange(0)}, False),
        ({"required": True}, {}, False),
        ({"type": click.Choice("ab")}, {"type": click.Choice("a")}, True),
        ({"type": click.IntRange(1)}, {"type": click.IntRange(1, 4)}, True),
        ({"type": click.FloatRange(0)}, {"type": click.FloatRange(0, min_open=True)}, True),
        ({"type": float}, {"type": int}, True),
        ({"default": 1}, {"default": 2}, True),
        ({"envvar": "NAME"}, {}, True),
        ({}, {"required": True}, True),
    ],
)
def test_a_flag_may_only_accept_more(old, new, breaks):
    record, found = (flags_of("c", click.Command("c", params=[click.Option(["--f"], **o)])) for o in (old, new))
    assert bool(broken_promises(record, found)) == breaks


@pytest.mark.parametrize(
    ("changes", "breaks"),
    [
        ({"new": 1, "later": "known", "rows": [{"n": 0.5, "m": 1}]}, False),
        ({"rows": [{"m": 1}]}, True),
        ({"rows": [{"n": "1"}]}, True),
        ({"object": "other"}, True),
    ],
)
def test_json_may_only_gain_keys(changes, breaks):
    value = {"object": "list", "rows": [{"n": 1}], "later": None}
    assert bool(broken_promises(keys_of("j", value), keys_of("j", value | changes))) == breaks
