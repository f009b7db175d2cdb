"""Products with a few rows, against float64 dequantise-then-multiply."""

from unittest import mock

import pytest
import torch
from kernel_cases import CASES, DENSE, PUBLISHED, assert_product, case, exact_weights
from triton_support import DEVICE, assert_near, integers, launch, normal, unwritten

from pagemoe.kernels.matrix import Matrix, cuda_kernel_passes
from pagemoe.kernels.projection import Activation, Adapter, Curve, Gating, Projection
from pagemoe.kernels.triton import formats, products
from pagemoe.pager.header import Spec
from pagemoe.pager.layout import PageLayout

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("seeded")]
TILE = 128, 256


def like(matrix, tensors):
    return Matrix.of(matrix.format, tensors) if matrix.format else Matrix(*tensors)


def moved(matrix):
    return like(matrix, [tensor.to(DEVICE) for tensor in matrix.tensors])


@pytest.mark.parametrize("name", [*DENSE, *CASES, *PUBLISHED])
def test_few_rows_multiply_straight_from_the_stored_weights(name):
    matrix = case(name, 131, 512 if name in PUBLISHED else 352)
    x, y = normal(1, matrix.shape[1]), unwritten(1, 131)
    products.multiply(moved(matrix), x, y, tile=TILE, launch=launch)
    assert_product(y.cpu(), x.cpu(), exact_weights(matrix))


def test_each_head_has_its_own_rows_in_both_directions():
    matrix, weights = moved(found := case("Q8_0", 3 * 11, 96)), exact_weights(found).to(DEVICE).view(3, 11, 96)
    x, y = normal(2, 3, 96, dtype=torch.bfloat16), unwritten(2, 3 * 4, dtype=torch.bfloat16)
    products.multiply(matrix, x.view(2, -1), y, heads=3, start=7, tile=TILE, launch=launch)
    assert_near(y, torch.einsum("thc,hrc->thr", x.double(), weights[:, 7:]).flatten(1))
    x, y = normal(2, 3, 9), unwritten(2, 3, 96)
    shape = products.tiling(matrix, (4, 64)) | {"ROWS": 7, "STRIDE": 11, "X_STRIDE": 9}
    launch(products.fold_kernel, (2, 2, 3), x, *formats.tensors_of(matrix), y, **shape)
    assert_near(y, torch.einsum("thr,hrc->thc", x[..., :7].double(), weights[:, :7]))


def paged(parts):
    """Two slots, of which the first holds zeros, and the page's tensors on the meta device."""
    layout = PageLayout({str(n): Spec.of(tensor) for n, tensor in enumerate([torch.zeros(3), *parts])})
    slots = torch.zeros(2, layout.nbytes, dtype=torch.uint8, device=DEVICE)
    for view, part in zip(list(layout.views(slots[1]).values())[1:], parts, strict=True):
        view.copy_(part)
    return slots, list(layout.views(torch.empty(layout.nbytes, dtype=torch.uint8, device="meta")).values())[1:]


@pytest.mark.parametrize(
    ("name", "activation"),
    [
        ("bfloat16", Activation(gating=Gating.HALVES)),
        ("mxfp4", Activation(gating=Gating.INTERLEAVED, slope=1.702, limit=0.5, shift=1.0)),
        ("Q4_K", Activation(curve=Curve.GELU_TANH, gating=Gating.HALVES)),
        ("zeroed4", Activation(curve=Curve.RELU_SQUARED)),
        ("nvfp4", Activation(curve=Curve.GELU, gating=Gating.HALVES)),
        ("fp8", None),
    ],
)
def test_experts_multiply_from_the_slot_at_each_address(name, activation):
    matrix, bias, up = case(name, 134, 256), torch.randn(134).bfloat16(), torch.randn(134, 3)
    (slots, (*stored, bias_view)), (adapters, (up_view,)) = paged([*matrix.tensors, bias]), paged([up])
    projection = Projection(like(matrix, stored), bias_view, Adapter(torch.empty(3, 256), up_view, 0.5))
    constants = products.expert_constants(projection, activation, TILE)
    addresses = [
        integers([s[1].data_ptr(), 0, s[0].data_ptr(), s[1].data_ptr()], torch.int64) for s in (slots, adapters)
    ]
    x, low, y = normal(2, 256) / 8, normal(4, 3), unwritten(4, constants["ROWS"])
    launch(products.expert_kernel, (4, -(-y.shape[1] // TILE[0])), *addresses, x, low, y, SHARING=2, **constants)
    product = x.cpu().double() @ exact_weights(matrix).T + bias.double() + 0.5 * (low[[0, 3]].cpu() @ up.T).double()
    assert_near(y[[0, 3]].cpu(), activation(product) if activation else product)
    assert y[1].isnan().all() and not y[2].any()


def test_a_kernel_that_gives_wrong_answers_is_not_used():
    def wrong(matrix, x, y):
        y.copy_(1.001 * x @ exact_weights(matrix).float().T)

    with mock.patch.object(products, "multiply", wrong), pytest.warns(UserWarning, match="int4 kernel failed.*error"):
        assert not cuda_kernel_passes.__wrapped__(CASES["int4"], torch.device("cpu"))
