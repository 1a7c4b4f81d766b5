import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from apex.contrib.index_mul_2d import index_mul_2d
from support import no_host_sync
from support.layers import DTYPES, assert_matches, laid_out, layouts


@given(st.integers(1, 9), st.integers(0, 30), st.integers(0, 20), st.sampled_from(DTYPES), layouts)
def test_any_shape_and_layout(device, table_rows, rows, width, dtype, layout):
    torch.manual_seed(0)
    index = torch.randint(table_rows, (rows,))
    picks, given_index = torch.eye(table_rows).double()[index], laid_out(index.to(device), layout)
    tensors = [torch.randn(count, width).to(device, dtype) for count in (table_rows, rows)]
    function = torch.autocast(device.type, torch.bfloat16)(lambda a, b: index_mul_2d(a, b, given_index))
    assert assert_matches(function, lambda a, b: picks @ a * b, tensors, layout=layout).dtype == dtype


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_repeats_are_summed_in_float32(device, dtype):
    table, rows = torch.ones(2, 3, device=device, dtype=dtype), torch.ones(8192, 3, device=device, dtype=dtype)
    index_mul_2d(table.requires_grad_(), rows, torch.zeros(8192, dtype=torch.int64, device=device)).sum().backward()
    assert table.grad.tolist() == [[8192] * 3, [0] * 3]


def test_second_and_third_derivatives():
    index = torch.tensor([2, 0, 2, 2])
    tensors = [torch.randn(rows, 2, dtype=torch.float64, requires_grad=True) for rows in (3, 4)]

    def forces(a, b):
        return torch.autograd.grad(index_mul_2d(a, b, index).square().sum(), (a, b), create_graph=True)

    assert torch.autograd.gradcheck(forces, tensors) and torch.autograd.gradgradcheck(forces, tensors)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({0: torch.ones(3)}, "have shapes"),
        ({1: torch.ones(1, 2)}, "have shapes"),
        ({1: torch.ones(4, 1)}, "have shapes"),
        ({1: torch.ones(4, 2).half()}, "in2 has torch.float16"),
        ({2: torch.zeros(4)}, "idx1 has dtype"),
        ({2: torch.tensor([0, 1, 2, 3])}, "out of"),
        ({2: torch.tensor([0, 1, 2, -1])}, "out of"),
    ],
)
def test_bad_input(changes, message):
    arguments = {0: torch.ones(3, 2), 1: torch.ones(4, 2), 2: torch.zeros(4).long()} | changes
    with pytest.raises((RuntimeError, IndexError), match=message):
        index_mul_2d(*arguments.values())


def test_no_host_sync(gpu):
    table, index = torch.ones(3, 8, device=gpu).half().requires_grad_(), torch.arange(3, device=gpu)
    with no_host_sync():
        index_mul_2d(table, table, index).sum().backward()
    assert (table.grad == 2).all()
