import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from apex._ops import weight_gradient
from apex.mlp import mlp_function
from fused_weight_gradient_mlp_cuda import wgrad_gemm_accum_fp16, wgrad_gemm_accum_fp32
from support import FLOATS, assert_close, no_host_sync
from support.layers import laid_out, layouts, replayed, small_integers


def added(x, dy, main_grad):
    return main_grad.double() + torch.einsum("...o,...i->oi", dy.double(), x.double())


@given(
    leading=st.lists(st.integers(0, 9), max_size=2),
    widths=st.tuples(*[st.sampled_from([1, 7, 32])] * 2),
    dtype=st.sampled_from(FLOATS),
    into_float=st.booleans(),
    layout=layouts,
)
def test_any_shape_and_layout(device, leading, widths, dtype, into_float, layout):
    torch.manual_seed(0)
    x, dy = (laid_out(torch.randn(*leading, width).to(device, dtype), layout).requires_grad_() for width in widths)
    main_grad = laid_out(torch.randn(widths[::-1]).to(device, torch.float32 if into_float else dtype), layout)
    want = added(x, dy, main_grad)
    with torch.autocast(device.type, torch.bfloat16):
        result = (wgrad_gemm_accum_fp32 if main_grad.dtype == torch.float32 else wgrad_gemm_accum_fp16)(
            x, dy, main_grad
        )
    assert result is None and not main_grad.requires_grad
    assert_close(main_grad, want)


def test_a_product_beyond_float16_reaches_its_slice_of_a_buffer(device, monkeypatch):
    monkeypatch.setattr(weight_gradient, "CHUNK", 40)
    x, buffer = torch.full((11, 4), 301.0, device=device).half(), torch.ones(20, device=device)
    wgrad_gemm_accum_fp32(x, x, buffer[1:17].view(4, 4))
    assert buffer.tolist() == [1] + [11 * 301**2 + 1] * 16 + [1] * 3


@pytest.mark.parametrize(
    ("function", "changes", "message"),
    [
        (wgrad_gemm_accum_fp16, {}, "use wgrad_gemm_accum_fp32"),
        (wgrad_gemm_accum_fp32, {2: torch.zeros(2, 4).half()}, "use wgrad_gemm_accum_fp16"),
        (wgrad_gemm_accum_fp16, {2: torch.zeros(2, 4).half()}, "needs the input's dtype"),
        (wgrad_gemm_accum_fp32, {2: torch.zeros(4, 2)}, "main_grad has shape"),
        (wgrad_gemm_accum_fp32, {1: torch.ones(5, 2)}, "same rows"),
        (wgrad_gemm_accum_fp32, {1: torch.ones(3, 2).half()}, "grad_output has dtype"),
        (wgrad_gemm_accum_fp32, {1: torch.ones(3, 2, device="meta")}, "is on meta"),
    ],
)
def test_bad_input_leaves_main_grad_alone(function, changes, message):
    arguments = {0: torch.ones(3, 4), 1: torch.ones(3, 2), 2: torch.zeros(2, 4)} | changes
    with pytest.raises(RuntimeError, match=message):
        function(*arguments.values())
    assert not arguments[2].any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_no_temporary_no_host_sync_and_cuda_graph(gpu, dtype):
    if torch.__version__ < "2.10" or torch.version.hip:
        pytest.skip("addmm cannot add a 16-bit product to float32 here")
    x, dy = (torch.randn(64, 512, device=gpu, dtype=dtype) for _ in range(2))
    main_grad = torch.zeros(512, 512, device=gpu)
    want = added(x, dy, main_grad)
    replayed(lambda: wgrad_gemm_accum_fp32(x, dy, main_grad), main_grad.zero_)
    wgrad_gemm_accum_fp32(x, dy, main_grad)  # this stream's first product allocates cuBLAS's workspace
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    with no_host_sync():
        wgrad_gemm_accum_fp32(x, dy, main_grad)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    assert_close(main_grad, 3 * want)


def test_the_product_of_older_releases(gpu):
    x, dy = (torch.randn(64, 32, device=gpu, dtype=torch.float16) for _ in range(2))
    main_grad = torch.randn(32, 32, device=gpu)
    want = added(x, dy, main_grad)
    weight_gradient._add_product(x, dy, main_grad)
    assert_close(main_grad, want)


def test_operands_too_large_for_one_product_go_in_blocks_of_rows(device, monkeypatch):
    monkeypatch.setattr(weight_gradient, "LARGEST_OPERAND", 100)
    x, dy = (small_integers(37, width).to(device, torch.float16) for width in (5, 6))
    for accumulate, dtype in ((wgrad_gemm_accum_fp32, torch.float32), (wgrad_gemm_accum_fp16, torch.float16)):
        main_grad = torch.ones(6, 5, device=device, dtype=dtype)
        want = added(x, dy, main_grad)
        accumulate(x, dy, main_grad)
        assert torch.equal(main_grad.double(), want)
    weight = torch.zeros(6, 5, device=device, dtype=torch.float16, requires_grad=True)
    for _ in range(2):  # recorded, then replayed
        assert torch.equal(torch.autograd.grad(mlp_function(0, 0, x, weight), weight, dy)[0].double(), want - 1)


@pytest.mark.huge
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_over_two_billion_elements(dtype, gpu):
    x, dy = (torch.zeros(2**20 + 8, width, device=gpu, dtype=torch.bfloat16) for width in (8, 2048))
    x[-3:], dy[-3:], x[0], dy[0] = 1, 1, 1, 1
    main_grad = torch.ones(2048, 8, device=gpu, dtype=dtype)
    (wgrad_gemm_accum_fp32 if dtype == torch.float32 else wgrad_gemm_accum_fp16)(x, dy, main_grad)
    assert (main_grad == 5).all()
