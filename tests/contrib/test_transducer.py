import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from apex._ops.transducer import joint as joint_op
from apex._ops.transducer import loss as loss_op
from apex.contrib.transducer import TransducerJoint, TransducerLoss
from support import FLOATS, assert_close, saved_tensors
from support.accesses import accesses_stay_inside
from support.row_softmax import LAYOUTS, assert_replays_without_sync, laid_out, with_gradient

NAN = float("nan")
UTTERANCES = st.lists(st.tuples(st.integers(1, 4), st.integers(1, 4)), min_size=1, max_size=5)


class Batch:
    """Utterances of (frames, steps), with transcripts whose padding is no class."""

    def __init__(self, device, utterances, classes=5, blank=0, integers=torch.int32):
        self.utterances, self.blank = utterances, blank
        self.f_len, self.g_len = torch.tensor(utterances, dtype=integers, device=device).unbind(1)
        self.frames, self.steps = (max(sizes) for sizes in zip(*utterances))
        self.ends, self.rows = (self.f_len * self.g_len).cumsum(0), sum(t * u for t, u in utterances)
        t, u = torch.arange(self.frames, device=device), torch.arange(self.steps, device=device)
        self.valid = (t[:, None] < self.f_len[:, None, None]) & (u < self.g_len[:, None, None])
        labels = (blank + torch.randint(1, classes, (len(utterances), self.steps - 1), device=device)) % classes
        self.labels = labels.masked_fill(u[1:] >= self.g_len[:, None], 10**9).to(integers)
        self.x = torch.randn(*self.valid.shape, classes).to(device)

    def loss(self, x, **options):
        module = TransducerLoss(packed_input=x.dim() == 2)
        return module(x, self.labels, self.f_len, self.g_len - 1, self.blank, self.ends, self.frames, **options)

    def joint(self, module, f, g):
        return module(f, g, self.f_len, self.g_len, self.ends, self.rows)

    def sum_over_alignments(self, x):
        """An alignment is the frame at which each label is emitted."""
        losses = []
        for logits, labels, (frames, steps) in zip(x, self.labels.tolist(), self.utterances):
            logp, paths = logits[:frames, :steps].log_softmax(-1), []
            for times in itertools.combinations_with_replacement(range(frames), steps - 1):
                moves = [(t, u, labels[u]) for u, t in enumerate(times)]
                moves += [(t, sum(time <= t for time in times), self.blank) for t in range(frames)]
                paths.append(logp[tuple(torch.tensor(moves).T)].sum())
            losses.append(-torch.stack(paths).logsumexp(0))
        return torch.stack(losses)


def check_loss(batch, x, packed, layout="contiguous", roundings=2):
    upstream = torch.randn(len(x)).to(x.dtype)
    x = x.masked_fill(~batch.valid[..., None], NAN)
    got = with_gradient(batch.loss, laid_out(x[batch.valid] if packed else x, layout), upstream)
    want = with_gradient(batch.sum_over_alignments, x.double().cpu(), upstream)
    assert got[0].dtype == got[1].dtype == x.dtype
    assert_close(got[0], want[0])
    assert_close(got[1], want[1][batch.valid.cpu()] if packed else want[1], roundings)
    assert packed or got[1][~batch.valid].eq(0).all()


@settings(max_examples=10)
@given(
    utterances=UTTERANCES,
    classes=st.sampled_from([2, 5, 16, 29, 131]),
    blank=st.integers(0, 200),
    packed=st.booleans(),
    dtype=st.sampled_from(FLOATS),
    layout=LAYOUTS,
    integers=st.sampled_from([torch.int32, torch.int64]),
)
def test_loss_is_the_sum_over_alignments(device, utterances, classes, blank, packed, dtype, layout, integers):
    torch.manual_seed(blank)
    batch = Batch(device, utterances, classes, blank % classes, integers)
    check_loss(batch, batch.x.to(dtype), packed, layout)


@pytest.mark.parametrize(("utterances", "classes"), [([(2, 70)], 3), ([(40, 2), (3, 1)], 3), ([(2, 2)], 4101)])
def test_loss_of_long_lattices_and_many_classes(device, utterances, classes):
    batch = Batch(device, utterances, classes)
    # The gradient's exponent is a difference of sums of some 70 terms, each sum near 100 and rounded at every step.
    check_loss(batch, batch.x, True, roundings=20)


def test_loss_with_impossible_moves_float64_and_autocast(device):
    batch = Batch(device, [(3, 3), (2, 2)])
    check_loss(batch, batch.x.double(), False)
    batch.x[0, 0, 0, batch.blank] = batch.x[0, 1, 1, batch.labels[0, 1]] = float("-inf")
    with torch.autocast(device.type, torch.bfloat16):
        check_loss(batch, batch.x, False)
    batch.x[1, 1, 1, batch.blank] = float("-inf")
    assert batch.loss(batch.x)[1] == float("inf")


def test_every_diagonal_of_alpha_and_beta_holds_the_whole_probability(device):
    batch, lattices = Batch(device, [(4, 3), (2, 2)]), []
    losses = batch.loss(batch.x[batch.valid], debug_list=lattices)
    through = (lattices[0] + lattices[1])[0].flip(1)
    assert_close(torch.stack([through.diagonal(k).logsumexp(0) for k in range(-3, 3)]), -losses[0].expand(6))


def test_loss_saves_no_copy_changes_nothing_and_repeats(device):
    batch = Batch(device, [(3, 2), (2, 3)])
    x = batch.x.half().requires_grad_()
    losses, saved = saved_tensors(lambda: batch.loss(x))
    assert [tensor.data_ptr() for tensor in saved if tensor.numel() > batch.valid.numel()] == [x.data_ptr()]
    summed = torch.autograd.grad(losses.sum(), x, retain_graph=True)[0]
    assert torch.equal(summed, torch.autograd.grad(losses, x, torch.ones_like(losses))[0])
    assert torch.equal(x, batch.x.half())


def test_second_derivative_of_joint_and_loss(device):
    batch = Batch(device, [(3, 2), (2, 3)])
    f, g = torch.randn(2, 2, 3, 5).to(device)

    def slope(function):
        return lambda f: torch.autograd.grad(function(f).square().sum(), f, create_graph=True)[0]

    got = with_gradient(slope(lambda f: batch.loss(batch.joint(TransducerJoint(True, True), f, g))), f, g)
    plain = slope(lambda f: batch.sum_over_alignments((f[:, :, None] + g.cpu()[:, None]).relu()))
    assert_close(got[1], with_gradient(plain, f.double().cpu(), g)[1], roundings=10)  # several passes over the lattice


@pytest.mark.parametrize("packed", [False, True])
def test_compile_and_vmap(packed):
    batch, module = Batch("cpu", [(3, 2), (2, 3)]), TransducerJoint(packed, relu=True)
    f, g = torch.randn(2, 2, 3, 5)
    function, upstream = lambda f: batch.loss(batch.joint(module, f, g)), torch.randn(2)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for got, want in zip(with_gradient(compiled, f, upstream), with_gradient(function, f, upstream)):
        assert_close(got, want)
    assert_close(torch.vmap(function)(torch.stack((f, 2 * f)))[1], function(2 * f))


def test_compiled_loss_serves_every_length_with_one_graph():
    graphs = []
    compiled = torch.compile(
        TransducerLoss(packed_input=True),
        fullgraph=True,
        dynamic=True,
        backend=lambda graph, _: graphs.append(graph) or graph,
    )
    for utterances in ([(7, 4), (2, 3)], [(9, 7), (3, 3)]):
        batch = Batch("cpu", utterances)
        x, lengths = batch.x[batch.valid], (batch.f_len, batch.g_len - 1)
        assert_close(compiled(x, batch.labels, *lengths, 0, batch.ends, batch.frames), batch.loss(x))
    assert len(graphs) == 1


@settings(max_examples=12)
@given(
    utterances=UTTERANCES,
    width=st.sampled_from([1, 6, 13, 64, 264]),
    options=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    dtype=st.sampled_from(FLOATS),
    layout=LAYOUTS,
)
def test_joint_matches_the_formula(device, utterances, width, options, dtype, layout):
    torch.manual_seed(width)
    batch, (packed, relu, dropout) = Batch(device, utterances, 2), options
    module, valid = TransducerJoint(*options, dropout_prob=0.25, probe_mask=True), batch.valid[..., None]
    f, g = (
        laid_out(torch.randn(len(utterances), size, width).to(device, dtype), layout).requires_grad_()
        for size in (batch.frames, batch.steps)
    )
    h = batch.joint(module, f, g)
    upstream = torch.randn(*batch.valid.shape, width).to(device, dtype).masked_fill(~valid, NAN)
    df, dg = torch.autograd.grad(h, (f, g), laid_out(upstream[batch.valid] if packed else upstream, layout))

    total = f.double()[:, :, None] + g.double()[:, None]
    passed = valid & (total > 0 if relu else torch.ones_like(total).bool())
    if module.mask_probe is not None:
        probed = module.mask_probe[0].bool() if packed else module.mask_probe[0].bool()[batch.valid]
        assert (probed <= passed[batch.valid]).all() if dropout else torch.equal(probed, passed[batch.valid])
        passed[batch.valid] = probed
    gain = 1 / 0.75 if dropout else 1
    want, grad = torch.where(valid, total * passed * gain, -1.0), torch.where(passed, upstream.double() * gain, 0.0)
    assert_close(h, want[batch.valid] if packed else want)
    assert_close(df, grad.sum(2))
    assert_close(dg, grad.sum(1))


def test_joint_dropout_draws_from_pytorchs_generator_at_the_right_rate(device):
    batch, ones = Batch(device, [(20, 20)]), torch.ones(1, 20, 32, device=device)

    def run(probability, seed):
        torch.manual_seed(seed)
        return batch.joint(TransducerJoint(dropout=True, dropout_prob=probability), ones, ones)

    h = run(0.3, 1)
    assert torch.equal(h, run(0.3, 1)) and not torch.equal(h, run(0.3, 2))
    assert abs(h.eq(0).float().mean() - 0.3) < 0.02  # five standard deviations
    assert run(1.0, 1).eq(0).all() and run(0, 1).eq(2).all()


def test_joint_sums_long_lines_and_relu_passes_nan_but_not_zero(device):
    batch, f, g = Batch(device, [(150, 2)]), torch.ones(1, 150, 8, device=device), torch.ones(1, 2, 8, device=device)
    f[0, 0, 0], f[0, 1, 1] = NAN, -1.0
    h, dg = with_gradient(lambda g: batch.joint(TransducerJoint(relu=True), f, g), g, torch.ones(1, 150, 2, 8))
    assert h[0, 0, :, 0].isnan().all()
    assert dg[0, 0].tolist() == [150, 149, *[150] * 6]


def test_spare_packed_rows_hold_minus_one_and_get_no_gradient(device):
    batch = Batch(device, [(2, 2), (1, 2)])
    batch.rows += 3
    h = batch.joint(TransducerJoint(pack_output=True), *torch.randn(2, 2, 2, 5).to(device))
    dx = with_gradient(batch.loss, h, torch.ones(2))[1]
    assert h.eq(-1).all(1).tolist() == dx.eq(0).all(1).tolist() == [False] * 6 + [True] * 3


SPOILS = [
    ("f_len", 4, "f_len holds 4"),
    ("f_len", -1, "f_len holds -1"),
    ("f_len", 2**32 + 2, "f_len holds"),
    ("g_len", 2**63 - 1, "_len holds"),
    ("g_len", -5, "_len holds"),
    ("ends", 2**62, "batch_offset is"),
    ("ends", -7, "batch_offset is"),
    ("ends", 11, "batch_offset is"),
]


def spoiled(device, name, value):
    batch = Batch(device, [(3, 2), (2, 3)], integers=torch.int64)
    getattr(batch, name)[1] = value
    return batch, *torch.randn(2, 2, 3, 5).to(device)


@pytest.fixture
def unchecked(monkeypatch):
    """As on a GPU, where the host does not look at lengths and offsets."""
    for module in (joint_op, loss_op):
        monkeypatch.setattr(module, "can_read_values", lambda tensor: False)


@pytest.mark.parametrize(("name", "value", "message"), SPOILS)
def test_bad_lengths_and_offsets_raise_on_the_cpu(name, value, message):
    batch, f, g = spoiled("cpu", name, value)
    with pytest.raises(RuntimeError, match=message):
        batch.joint(TransducerJoint(pack_output=True), f, g)
    with pytest.raises(RuntimeError, match=message):
        batch.loss(batch.x[batch.valid])


def run_spoiled(device, name, value):
    batch, f, g = spoiled(device, name, value)
    for packed in [True] if name == "ends" else [False, True]:
        x = batch.x[batch.valid] if packed else batch.x
        losses, dx = with_gradient(batch.loss, x, torch.ones(2))
        assert losses.isnan().tolist() == [False, True] and dx.isfinite().all()
        h, df = with_gradient(lambda f, packed=packed: batch.joint(TransducerJoint(packed, True), f, g), f, x)
        first, second = h.chunk(2)
        assert first.isfinite().all() and second.isnan().all() and df[1].eq(0).all()


@pytest.mark.parametrize(("name", "value", "message"), SPOILS)
def test_unchecked_bad_lengths_and_offsets_give_nan(device, unchecked, name, value, message):
    run_spoiled(device, name, value)


def test_no_access_leaves_a_tensor_whatever_the_lengths_offsets_and_labels(kernel_device, unchecked):
    with accesses_stay_inside(kernel_device):
        for name, value, _ in SPOILS[::2]:
            run_spoiled(kernel_device, name, value)
        batch = Batch(kernel_device, [(3, 1), (2, 3), (1, 2), (2, 2)], 131)
        batch.labels[1, 0] = 10**9
        for ends in ([3, 9, 11, 15], [-3, 3, 5, 9], [12, 18, 2, 6], [3, 1, 3, 7]):
            batch.ends = torch.tensor(ends)
            with_gradient(batch.loss, batch.x[batch.valid], torch.ones(4))


def test_a_label_that_is_no_class_raises_on_the_cpu():
    with pytest.raises(RuntimeError, match="label holds 5"):
        spoiled("cpu", "labels", 5)[0].loss(torch.randn(2, 3, 3, 5))


def test_unchecked_label_that_is_no_class_gives_nan(device, unchecked):
    batch, _, _ = spoiled(device, "labels", 5)
    assert batch.loss(batch.x).isnan().tolist() == [False, True]


def test_bad_arguments_are_named(device):
    batch, f = Batch(device, [(3, 2), (2, 3)]), torch.randn(2, 3, 5).to(device)
    for message, call in {
        "label has shape": lambda: batch.loss(batch.x[:, :, :2]),
        "x is torch.int64": lambda: batch.loss(batch.x.long()),
        "f has shape": lambda: batch.joint(TransducerJoint(), f, f[..., :4]),
        "f_len has shape": lambda: batch.joint(TransducerJoint(), f[:1], f[:1]),
        "g_len is torch.float32": lambda: TransducerJoint()(f, f, batch.f_len, batch.g_len.float()),
        "g_len is on meta": lambda: TransducerJoint()(f, f, batch.f_len, batch.g_len.to("meta")),
        "dropout_prob is 2": lambda: batch.joint(TransducerJoint(dropout=True, dropout_prob=2), f, f),
    }.items():
        with pytest.raises((RuntimeError, ValueError), match=message):
            call()


@pytest.mark.parametrize("packed", [False, True])
def test_no_host_sync_and_cuda_graphs(gpu, packed):
    batch, module = Batch(gpu, [(30, 9), (21, 12), (7, 1)], 131), TransducerJoint(packed, relu=True)
    f, g = torch.randn(3, 30, 131, device=gpu), torch.randn(3, 12, 131, device=gpu)
    assert_replays_without_sync(lambda f: batch.loss(batch.joint(module, f, g)), f, torch.ones(3, device=gpu))


@pytest.mark.parametrize("steps", [61, 200, 700])
def test_lattices_of_several_warps_match_float64(gpu, steps):
    batch = Batch(gpu, [(50, steps), (33, steps // 2)], 8)
    got, want = (with_gradient(batch.loss, x, torch.ones(2)) for x in (batch.x, batch.x.double()))
    assert_close(got[0], want[0])
    # α and β are rounded at every diagonal, and their absolute error is the gradient's relative one.
    assert_close(got[1], want[1], roundings=float(want[0].max()))


@pytest.mark.huge
def test_over_two_billion_elements(gpu):
    batch, module = Batch(gpu, [(128, 64)] * 65), TransducerJoint(pack_output=True)
    last = Batch(gpu, [(128, 64)])
    last.labels = batch.labels[-1:]
    f, g = torch.randn(65, 128, 4096, device=gpu).half(), torch.randn(65, 64, 4096, device=gpu).half()
    got = with_gradient(lambda f: batch.loss(batch.joint(module, f, g)), f, torch.ones(65))
    want = with_gradient(lambda f: last.loss(last.joint(module, f, g[-1:])), f[-1:], torch.ones(1))
    assert_close(got[0][-1:], want[0])
    assert_close(got[1][-1:], want[1])
