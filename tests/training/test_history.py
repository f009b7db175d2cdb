"""Training gives the numbers that release 0.1.0 gave.

On one CPU the bits are the same. With other vector instructions and another BLAS path, the losses moved by 2e-7 of
their size, the norms by 9e-6 and the weights by 2e-6, and the tolerances leave room for ten times that or more.
"""

import json

import pytest
from history_support import FIXTURES, RECIPES, loss_curve, resumed_weights
from safetensors.torch import load_file

from support import assert_within

RECORDED = FIXTURES / "training-0.1.0"


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_seeded_loss_curve_has_not_moved(tmp_path, recipe):
    found, expected = loss_curve(recipe, tmp_path), json.loads((RECORDED / f"curve-{recipe}.json").read_text())
    for key, tolerance in (("lr", 1e-12), ("loss", 1e-5), ("grad_norm", 1e-4)):
        assert found[key] == pytest.approx(expected[key], rel=tolerance), key


@pytest.mark.parametrize("name", ["full", "lora"])
def test_a_version_1_run_resumes_to_the_weights_that_its_release_reached(tmp_path, name):
    assert_within(resumed_weights(name, tmp_path), load_file(RECORDED / f"resumed-{name}.safetensors"), 2e-5)
