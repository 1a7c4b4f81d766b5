"""O1."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import exp, nn
from torch._dynamo.testing import CompileCounter
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

from apex import amp
from apex.amp.handle import start_casts
from apex.fused_dense import FusedDenseGeluDense
from apex.normalization import FusedLayerNorm
from apex.transformer.enums import AttnMaskType
from apex.transformer.functional import FusedScaleMaskSoftmax
from support import assert_close
from support.amp import backward, loss_of, make_model, train
from support.optimizers import are_equal


def start(device):
    model = make_model(device)
    return amp.initialize(model, torch.optim.SGD(model.parameters(), lr=0.5), verbosity=0)


def product_dtype(device):
    return (torch.ones(2, 2, device=device) @ torch.ones(2, 2, device=device)).dtype


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        return None, ctx.saved_tensors[0].t() @ grad


def test_training_tracks_float32(device):
    plain = make_model(device)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.5)
    for seed in range(4):
        optimizer.zero_grad()
        loss_of(plain, seed).backward()
        optimizer.step()
    for got, want in zip(train(*start(device), range(4)), plain.parameters()):
        assert_close(got, want, roundings=4, dtype=torch.float16)


def test_no_stale_copy_of_an_edited_weight(device):
    model, optimizer = start(device)
    with torch.no_grad():
        loss_of(model)
        for p in model[3].parameters():
            p.zero_()
    loss = loss_of(model)
    backward(loss, optimizer)
    assert loss == 0
    assert all(p.grad is not None for p in model.parameters())


def test_linear_then_fused_layer_norm(device):
    model = amp.initialize(nn.Sequential(nn.Linear(6, 8), FusedLayerNorm(8)).to(device))
    loss_of(model).backward()
    assert model[1].weight.grad.dtype == torch.float32


@pytest.mark.parametrize("multiply", [torch.mm, Product.apply])
@pytest.mark.parametrize("how", ["backward", "grad"])
def test_a_float32_region_has_a_float32_backward_outside_scale_loss_too(multiply, how, device):
    start(device)
    weight = torch.ones(2, 2, device=device, requires_grad=True)
    with amp.disable_casts():
        loss = multiply(torch.full((2, 2), 1e6, device=device), weight).sum()
    grad = torch.autograd.grad(loss, weight)[0] if how == "grad" else (loss.backward(), weight.grad)[1]
    assert grad.unique().tolist() == [2e6]
    assert product_dtype(device) == torch.float16


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_gradient(reentrant, device):
    model, optimizer = start(device)
    x, found = torch.randn(5, 6, device=device, requires_grad=True), []
    for forward in (model, lambda x: checkpoint(model, x, use_reentrant=reentrant)):
        optimizer.zero_grad()
        backward(forward(x).float().mean() / 16, optimizer)
        found.append([p.grad for p in model.parameters()])
    assert are_equal(*found)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_binary_cross_entropy_is_computed_in_float32(dtype, device):
    p, target = torch.full((3,), 0.25, device=device, dtype=dtype, requires_grad=True), torch.ones(3, device=device)
    start(device)
    loss = nn.BCELoss(torch.ones_like(p, requires_grad=False), reduction="sum")(p, target)
    loss.backward()
    assert loss.dtype == torch.float32
    assert p.grad.tolist() == [-4.0] * 3


def test_a_gpu_run_leaves_the_cpu_in_float32(gpu):
    start(gpu)
    assert nn.Linear(2, 2)(torch.ones(2)).dtype == torch.float32
    assert amp.half_function(lambda x: x.dtype)(torch.ones(2)) == torch.float32


def test_a_callers_thread_casts_in_the_model_unless_it_disables_casts(device):
    model, _ = start(device)
    x = torch.ones(2, 6, device=device)

    def work():
        with amp.disable_casts():
            paused = model(x).dtype
        return model(x).dtype, paused, amp.half_function(lambda x: x.dtype)(x)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() == (torch.float16, torch.float32, torch.float16)


def test_disable_casts_nests_survives_exceptions_and_a_callers_autocast_is_obeyed(device):
    model, _ = start(device)
    with pytest.raises(KeyError), amp.disable_casts():
        with amp.disable_casts():
            pass
        assert product_dtype(device) == torch.float32
        raise KeyError
    with torch.autocast(device.type, enabled=False):
        assert model(torch.ones(2, 6, device=device)).dtype == torch.float32
    assert product_dtype(device) == torch.float16


def test_a_later_call_undoes_every_patch(device):
    def snapshot():
        return torch.autograd._engine_run_backward, dict(vars(torch.autograd.function.BackwardCFunction)), F.relu

    before = snapshot()
    amp.register_float_function(F, "relu")
    start(device)
    assert snapshot() != before
    amp.initialize(nn.Identity(), enabled=False)
    assert snapshot() == before
    assert (product_dtype(device), torch.is_autocast_cache_enabled()) == (torch.float32, True)


def test_registration_after_initialize_and_of_static_methods(device):
    class Library:
        @staticmethod
        def probe(x):
            return x.dtype

    start(device)
    amp.register_half_function(Library, "probe")
    assert Library().probe(torch.ones(1, device=device)) == torch.float16


def test_names_added_to_the_lists_are_cast(device, monkeypatch):
    lists = amp.lists.functional_overrides
    monkeypatch.setattr(lists, "FP16_FUNCS", [*lists.FP16_FUNCS, "softmax"])
    start(device)
    assert F.softmax(torch.ones(2, device=device), 0).dtype == torch.float16


@pytest.fixture
def old_api_device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def test_the_2018_handle_scales_and_skips(old_api_device, capsys):
    handle, model = amp.init(True, False), make_model(old_api_device)
    optimizer, moved = torch.optim.SGD(model.parameters(), lr=0.5), []
    for factor in (float("inf"), 1.0):
        before = model[0].weight.detach().clone()
        optimizer.zero_grad()
        with handle.scale_loss(loss_of(model) * factor, optimizer) as scaled:
            scaled.backward()
        optimizer.step()
        moved.append(not torch.equal(before, model[0].weight))
    assert (moved, handle.has_cache, handle._default_scaler.loss_scale()) == ([False, True], False, 32768.0)
    assert capsys.readouterr().out == "Gradient overflow, skipping update\n"


def test_the_2018_proxy_has_a_scaler_for_each_loss(old_api_device):
    weight = torch.zeros(1, device=old_api_device, requires_grad=True)
    optimizer = amp.init().wrap_optimizer(torch.optim.SGD([weight], lr=1.0), num_loss=2)
    for slopes in ((1.0, float("inf")), (1.0, 2.0)):
        optimizer.zero_grad()
        for slope in slopes:
            with optimizer.scale_loss(weight.sum() * slope) as scaled:
                scaled.backward()
        with pytest.raises(RuntimeError, match="num_loss is 2"):
            optimizer.scale_loss(weight.sum())
        optimizer.step()
    assert [scaler.loss_scale() for scaler in optimizer._loss_scaler] == [65536.0, 32768.0]
    assert weight.item() == -3
    assert optimizer.defaults["lr"] == 1.0


O1_FLAGS = (True, torch.float16, False)
BLOCKS = {
    "off": lambda kind: torch.autocast(kind, enabled=False),
    "float16": lambda kind: torch.autocast(kind, torch.float16, cache_enabled=False),
    "bfloat16": lambda kind: torch.autocast(kind, torch.bfloat16),
    "elsewhere": lambda kind: torch.autocast("cpu" if kind == "cuda" else "cuda", enabled=False),
}


def flags(device):
    kind = device.type
    return torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind), torch.is_autocast_cache_enabled()


def stop():
    amp.initialize(nn.Identity(), enabled=False)


def through_blocks(names, device, actions):
    """The flags at each place: before the blocks, after entering each, and after leaving each."""
    found, stacks = [], [contextlib.ExitStack() for _ in names]
    for place in range(2 * len(names) + 1):
        for action in actions.get(place, ()):
            action()
        found.append(flags(device))
        if place < len(names):
            stacks[place].enter_context(BLOCKS[names[place]](device.type))
        elif stacks:
            stacks.pop().close()
    return found


@pytest.mark.parametrize("outer", BLOCKS)
@pytest.mark.parametrize("inner", BLOCKS)
def test_o1_starts_and_ends_anywhere_among_autocast_blocks(outer, inner, device):
    functions = torch.set_autocast_cache_enabled, torch.autocast_decrement_nesting
    plain = through_blocks([outer, inner], device, {})
    for first in range(5):
        for last in range(first, 5):
            for again in range(first, last + 1):
                actions = {place: [] for place in range(5)}
                for place, action in ((first, lambda: start(device)), (again, lambda: start(device)), (last, stop)):
                    actions[place].append(action)
                found = through_blocks([outer, inner], device, actions)
                older_blocks_only = [place for place in range(first, last) if min(place, 4 - place) <= first]
                assert all(found[place] == O1_FLAGS for place in older_blocks_only)
                # A block that was entered under O1 has inherited from it.
                settled = [place for place in range(last, 5) if min(place, 4 - place) <= first]
                assert all(found[place] == plain[place] for place in settled)
                assert (torch.set_autocast_cache_enabled, torch.autocast_decrement_nesting) == functions


def test_o1_outlasts_a_decorated_function_that_raises(device):
    @torch.autocast(device.type, torch.bfloat16)
    def set_up():
        start(device)
        with torch.autocast(device.type, enabled=False):
            assert product_dtype(device) == torch.float32
        assert torch.compile(product_dtype, fullgraph=True, backend="aot_eager")(device) == torch.float16
        raise KeyError

    with pytest.raises(KeyError):
        set_up()
    assert (flags(device), product_dtype(device)) == (O1_FLAGS, torch.float16)


def test_the_2018_handle_inside_blocks(old_api_device):
    before = flags(old_api_device)
    with BLOCKS["off"](old_api_device.type):
        handle = amp.init()
    assert product_dtype(old_api_device) == torch.float16
    with BLOCKS["bfloat16"](old_api_device.type):
        handle._deactivate()
        assert product_dtype(old_api_device) == torch.bfloat16
    assert flags(old_api_device) == before


def interpolation(mode, dims, **options):
    return lambda x: F.interpolate(x.reshape(1, 1, *[1] * (dims - 1), -1), scale_factor=2, mode=mode, **options)


UNARY = ("acos", "asin", "cosh", "sinh", "tan", "erfinv", "exp", "expm1", "log", "log2", "log10", "reciprocal", "rsqrt")
IN_FLOAT32 = {
    **{name: getattr(torch, name) for name in (*UNARY, "sum", "prod", "norm")},
    "imported earlier": lambda x: exp(x * 32),
    "method": lambda x: (x * 32).exp(),
    "power": lambda x: x**2 + 2**x + x**x,
    "sum of rows": lambda x: x.sum(1, keepdim=True),
    "cumsum": lambda x: x.cumsum(1),
    "cumprod": lambda x: x.cumprod(1),
    "norm of rows": lambda x: x.norm(3, 1),
    "dist": lambda x: x.dist(x.flip(0)),
    "renorm": lambda x: x.renorm(2, 0, 0.5),
    "softmax": nn.Softmax(1),
    "log_softmax": nn.LogSoftmax(1),
    "softmin": nn.Softmin(1),
    "softplus": nn.Softplus(),
    "layer_norm": nn.LayerNorm(4, elementwise_affine=False),
    "group_norm": nn.GroupNorm(1, 4, affine=False),
    "normalize": F.normalize,
    "cosine_similarity": lambda x: F.cosine_similarity(x, x.flip(0)),
    "mse_loss": lambda x: F.mse_loss(x, x.flip(0)),
    **{f"{mode} {dims}": interpolation(mode, dims) for mode in ("nearest", "nearest-exact") for dims in (1, 2, 3)},
    **{mode: interpolation(mode, dims) for dims, mode in enumerate(("linear", "bilinear", "trilinear"), 1)},
    "bicubic": interpolation("bicubic", 2),
    "antialiased": interpolation("bilinear", 2, antialias=True),
}
IN_FLOAT32_ON_CPU = {
    "gelu": nn.GELU("tanh"),
    "std": torch.std,
    "var": lambda x: x.var(1, correction=0) + x.var(1, True) + x.var(False),
    "nuclear norm": lambda x: x.norm("nuc"),
    "matrix_exp": lambda x: torch.matrix_exp(torch.stack([x[:, :2], x[:, 2:]])),
}


def halves(device):
    return torch.linspace(0.1, 0.9, 8, device=device).reshape(2, 4).half()


def test_the_float32_list(device):
    x, functions = halves(device), IN_FLOAT32 | (IN_FLOAT32_ON_CPU if device.type == "cpu" else {})
    wanted = {name: function(x.float()) for name, function in functions.items()}
    start(device)
    torch.testing.assert_close({name: function(x) for name, function in functions.items()}, wanted)


def test_widened_results_mix_with_16_bit_operands(device):
    start(device)
    x, index = torch.ones(3, 3, device=device).half(), torch.arange(3, device=device)
    row, widened = x[0], x[0].pow(2)
    sums = [x.mv(widened), row.addmv(x, widened, beta=0), row.dot(widened), row.vdot(widened)]
    sums += [torch.tensordot(x, widened, 1), F.bilinear(row, widened, x[None]) / 3]
    sums += [row.cross(widened, 0) + 3, row.scatter_add(0, index, widened * 2)]
    assert [total.unique().tolist() for total in sums] == [[3]] * 8
    assert row.dot(row).dtype == torch.float16


def test_fused_layers_keep_the_dtypes_that_they_have_under_autocast(device):
    dense, x = FusedDenseGeluDense(4, 8, 4).to(device), halves(device)
    softmax = FusedScaleMaskSoftmax(True, False, AttnMaskType.padding, False, None, False, None)

    def results():
        y = dense(x)
        return y, softmax(x[None, None], None).dtype, torch.autograd.grad(y, dense.weight2, torch.ones_like(y))

    with torch.autocast(device.type, torch.float16):
        y, dtype, grad = results()
    start(device)
    found = results()
    assert found[1] == dtype
    torch.testing.assert_close((found[0], found[2][0].half()), (y, grad[0].half()))


def test_what_the_float32_list_leaves_alone(device):
    x = halves(device)
    start(device)
    kept = [x.clone().exp_(), torch.exp(x, out=torch.empty_like(x)), x.softmax(0, torch.half), x.norm(dtype=torch.half)]
    with amp.disable_casts():
        kept.append(x.exp())
    assert {y.dtype for y in [*kept, x.sum(dtype=torch.half)]} == {torch.float16}
    assert (x.double().exp().dtype, x.long().sum().dtype) == (torch.float64, torch.int64)
    stop()
    assert x.exp().dtype == torch.float16


def test_a_callers_own_autocast_keeps_pytorchs_dtypes(device):
    def dtypes(dtype):
        x = halves(device).to(dtype)
        with torch.autocast(device.type, dtype):
            products = [torch.einsum(equation, x.float(), x.float()) for equation in ("ij,kj->ik", "ij,ij->ij")]
            return [y.dtype for y in (*products, x.exp(), x.sum(), x.softmax(0), F.gelu(x), F.layer_norm(x, (4,)))]

    before = dtypes(torch.bfloat16), dtypes(torch.float16)
    start(device)
    assert dtypes(torch.bfloat16) == before[0]
    stop()
    assert dtypes(torch.float16) == before[1]


@pytest.mark.parametrize("how", ["plain", "checkpoint", "reentrant", "compile"])
def test_exponentials_and_an_einsum_of_float32_in_both_passes(how, device):
    def function(scores, positions, weight):
        return scores.exp().sum(-1) * 2.0**-20, torch.einsum("ij,jk->ik", positions, weight).square()

    if how == "compile" and not hasattr(torch._functorch.config, "backward_pass_autocast"):
        pytest.skip("this PyTorch always compiles backward under forward's autocast")
    run = {
        "plain": function,
        "checkpoint": lambda *args: checkpoint(function, *args, use_reentrant=False),
        "reentrant": lambda *args: checkpoint(function, *args, use_reentrant=True),
        "compile": torch.compile(function, fullgraph=True, backend="aot_eager"),
    }[how]
    scores = torch.full((2,), 20.0, device=device, dtype=torch.float16, requires_grad=True)
    positions, weight = torch.full((2, 2), 4097.0, device=device), torch.ones(2, 2, device=device, requires_grad=True)
    start(device)
    total, squares = run(scores, positions, weight)
    (total + squares.sum()).backward()
    assert (total.item(), scores.grad.tolist()) == (pytest.approx(925.3792), [462.75] * 2)
    torch.testing.assert_close(squares, torch.full_like(weight, 8194.0**2))
    torch.testing.assert_close(weight.grad, torch.full_like(weight, 4 * 8194.0 * 4097))


def einsum_dtypes(device):
    pairs = [(torch.float32, torch.float32), (torch.float32, torch.float16), (torch.float64, torch.float64)]
    return [
        torch.einsum("ij,jk", *[torch.empty(2, 2, device=device, dtype=dtype) for dtype in pair]).dtype
        for pair in pairs
    ]


def test_an_einsum_is_cast_only_with_a_16_bit_operand(device):
    start(device)
    assert einsum_dtypes(device) == [torch.float32, torch.float16, torch.float64]


def test_the_rules_for_cuda_on_fake_tensors():
    start_casts("cuda")
    with FakeTensorMode():
        assert einsum_dtypes("cuda") == [torch.float32, torch.float16, torch.float64]
        p = torch.empty(2, device="cuda", dtype=torch.float16)
        assert F.binary_cross_entropy(p, p).dtype == torch.float32
        torch.set_autocast_dtype("cuda", torch.bfloat16)
        assert einsum_dtypes("cuda") == [torch.bfloat16, torch.bfloat16, torch.float64]


def test_dynamo_does_not_compile_the_casts_at_a_graph_break(device):
    @torch.compiler.disable(recursive=False)
    def eager(x):
        return torch.einsum("ij,kj", x, x).exp()

    counter = CompileCounter()
    start(device)
    assert torch.compile(lambda x: eager(x / 2), backend=counter)(halves(device)).dtype == torch.float32
    assert counter.op_count == 1
