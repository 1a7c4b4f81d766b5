import copy
import io
import warnings
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import apex.RNN
from apex import amp
from apex._ops import recurrent
from apex.reparameterization import apply_weight_norm
from apex.RNN.cells import mLSTMCell
from apex.RNN.RNNBackend import stackedRNN
from support import assert_close

KINDS = ["LSTM", "GRU", "ReLU", "Tanh", "mLSTM"]
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


def make(kind, *sizes, **options):
    return getattr(apex.RNN, kind)(*sizes or (3, 5, 2), **options)


def step_by_formula(kind, cell, x, h, c):
    m = (x @ cell.w_mih.T) * (h @ cell.w_mhh.T) if kind == "mLSTM" else h
    a, b = x @ cell.w_ih.T + (cell.b_ih if cell.bias else 0), m @ cell.w_hh.T + (cell.b_hh if cell.bias else 0)
    if kind == "GRU":
        r, z, _ = (a + b).sigmoid().chunk(3, 1)
        h = (1 - z) * (a.chunk(3, 1)[2] + r * b.chunk(3, 1)[2]).tanh() + z * h
    elif kind in ("ReLU", "Tanh"):
        h = getattr(torch, kind.lower())(a + b)
    else:
        i, f, g, o = (a + b).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
    return h @ cell.w_ho.T if hasattr(cell, "w_ho") else h, c


def by_formula(kind, stack, x, reverse=False):
    """The output, and each layer's last h."""
    zeros = lambda size: x.new_zeros(x.shape[1], size)  # noqa: E731
    states, outputs = {cell: (zeros(cell.output_size), zeros(cell.hidden_size)) for cell in stack.rnns}, {}
    for t in range(len(x))[:: -1 if reverse else 1]:
        outputs[t] = x[t]
        for cell in stack.rnns:
            states[cell] = step_by_formula(kind, cell, outputs[t], *states[cell])
            outputs[t] = states[cell][0]
    return torch.stack([outputs[t] for t in range(len(x))]), [states[cell][0] for cell in stack.rnns]


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("kind", KINDS)
@given(
    sizes=st.tuples(*[st.integers(1, 3)] * 3),
    output_size=st.sampled_from([None, 2, 7]),
    flags=st.tuples(*[st.booleans()] * 4),
)
def test_values_and_gradients_match_the_formula(where, kind, sizes, output_size, flags):
    (layers, steps, batch), (bias, batch_first, reverse, collects) = sizes, flags
    options = {"bias": bias, "batch_first": batch_first, "output_size": None if kind == "GRU" else output_size}
    rnn = make(kind, 3, 5, layers, **options).to(where, torch.float64).eval()
    x = torch.randn(steps, batch, 6, dtype=torch.float64, device=where, requires_grad=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        output, hidden = rnn(x[..., ::2].transpose(0, int(batch_first)), collects, reverse)
    got = [output.transpose(0, int(batch_first)), *(hidden[0][0 if reverse else -1] if collects else hidden[0])]
    output, last = by_formula(kind, rnn, x[..., ::2], reverse)
    for results in (got, wanted := [output, *last]):
        results += torch.autograd.grad(sum(r.sin().sum() for r in results), [x, *rnn.parameters()])
    for pair in zip(got, wanted, strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("kind", KINDS[:4])
def test_a_stack_is_one_fused_call_even_under_weight_norm(kind, monkeypatch):
    rnn, calls = apply_weight_norm(make(kind)), []
    fused = recurrent.FUSED[step := rnn.rnns[0].cell]
    monkeypatch.setitem(recurrent.FUSED, step, lambda *args: calls.append(1) or fused(*args))
    rnn.double().rnns[1].w_hh_g.data.mul_(3)
    output, _ = rnn(x := torch.randn(4, 2, 3).double())
    assert calls == [1]
    assert_close(rnn.rnns[1].w_hh.norm(dim=1), rnn.rnns[1].w_hh_g.flatten())
    assert_close(output, by_formula(kind, rnn, x)[0])


@pytest.mark.parametrize("kind", KINDS[:4])
@pytest.mark.parametrize("bias", [False, True])
def test_cudnn_finds_the_weights_packed(gpu, kind, bias, monkeypatch):
    rnn = make(kind, bias=bias, output_size=2 if kind == "LSTM" else None)
    before = [p.clone() for p in rnn.parameters()]
    assert len({p.untyped_storage().data_ptr() for p in rnn.to(gpu).parameters()}) == 1
    assert all(torch.equal(p.cpu(), old) for p, old in zip(rnn.parameters(), before))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        monkeypatch.setattr(warnings, "filterwarnings", lambda *args: None)
        rnn(torch.ones(2, 2, 3, device=gpu))
        monkeypatch.undo()


@pytest.mark.parametrize("where", DEVICES)
def test_a_call_does_not_make_python_repeat_its_warnings(where):
    rnn = make("LSTM").to(where)
    rnn(x := torch.ones(2, 2, 3, device=where))
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        for _ in range(2):
            warnings.warn("the caller's own", stacklevel=1)
            rnn(x)
    assert len(shown) == 1


def test_a_copy_whose_weights_are_not_packed_runs_without_a_warning(gpu):
    rnn, x = make("LSTM").to(gpu, torch.float64), torch.ones(2, 2, 3, device=gpu, dtype=torch.float64)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_close(copy.deepcopy(rnn)(x)[0], rnn(x)[0])


def test_a_cells_hooks_see_every_step():
    rnn, seen = make("LSTM"), []
    rnn.rnns[1].register_forward_hook(lambda cell, args, state: seen.append(state[0]))
    assert torch.equal(rnn(torch.randn(4, 2, 3))[0], torch.stack(seen))


def test_one_cell_as_two_layers_has_one_state():
    rnn, x = stackedRNN([make("Tanh", 3, 3, 1).rnns[0]] * 2, 2), torch.randn(4, 2, 3)
    assert_close(rnn(x)[0], by_formula("Tanh", rnn, x)[0])


def test_the_mlstm_step_as_a_function():
    cell, (x, h, c) = make("mLSTM", 5, 5, 1).rnns[0], torch.randn(3, 2, 5)
    got = mLSTMCell(x, (h, c), cell.w_ih, cell.w_hh, cell.w_mih, cell.w_mhh, cell.b_ih, cell.b_hh)
    assert_close(torch.stack(got), torch.stack(step_by_formula("mLSTM", cell, x, h, c)))


@pytest.mark.parametrize("collects", [False, True])
def test_both_directions_side_by_side(collects):
    rnn, x = make("LSTM", bidirectional=True, batch_first=True, output_size=4), torch.randn(2, 3, 3)
    output, hidden = rnn(x, collects)
    forward, backward = (
        by_formula("LSTM", rnn.fwd, x.transpose(0, 1)),
        by_formula("LSTM", rnn.bckwrd, x.transpose(0, 1), True),
    )
    assert_close(output.transpose(0, 1), torch.cat([forward[0], backward[0]], -1))
    if collects:
        assert torch.equal(hidden[0][1][-1], output[:, 1])
    else:
        assert_close(hidden[0][0], torch.cat([forward[1][0], backward[1][0]], -1))
    rnn.detach_hidden()
    assert not rnn.bckwrd.rnns[1].hidden[1].requires_grad
    rnn.init_inference(2)
    assert torch.equal(rnn(x, collects)[0], output)


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("kind", ["GRU", "mLSTM"])
def test_dropout_acts_between_layers_in_training(where, kind):
    rnn, outputs = make(kind, dropout=1.0).to(where), []
    for is_training in (True, True, False, False):
        rnn.train(is_training).reset_hidden(2)
        outputs.append(rnn(torch.randn(4, 2, 3, device=where))[0])
    assert torch.equal(*outputs[:2]) and outputs[0].all()
    assert not torch.equal(*outputs[2:])


@pytest.mark.parametrize("kind", ["LSTM", "mLSTM"])
def test_the_state_follows_to_copies_and_pickles(kind):
    rnn, x = apply_weight_norm(make(kind)), torch.randn(4, 2, 3)
    rnn(x)
    torch.save(rnn, stream := io.BytesIO())
    others = [copy.deepcopy(rnn), torch.load(io.BytesIO(stream.getvalue()), weights_only=False)]
    assert rnn.double().rnns[0].hidden[1].dtype == torch.float64
    wanted = rnn(x.double())[0]
    for other in others:
        assert_close(other(x)[0], wanted)


@pytest.mark.parametrize("kind", ["LSTM", "mLSTM"])
def test_training_goes_on_from_a_state_made_in_inference_mode(kind):
    rnn, x = make(kind).double(), torch.randn(4, 2, 3).double()
    with torch.inference_mode():
        rnn(x[:2])
    (output := rnn(x[2:])[0]).sum().backward()
    assert_close(output, by_formula(kind, rnn, x)[0][2:])


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "mLSTM"])
@pytest.mark.parametrize("level", ["O1", "O2", "bfloat16"])
def test_mixed_precision(where, kind, level):
    rnn, x = make(kind).to(where), torch.randn(4, 2, 3, device=where)
    wanted = by_formula(kind, rnn, x)[0]
    if level != "bfloat16":
        amp.initialize(rnn, opt_level=level, verbosity=0)
    with torch.autocast(where, torch.bfloat16) if level == "bfloat16" else warnings.catch_warnings():
        output = torch.cat([rnn(half)[0] for half in x.chunk(2)])
    output.float().sum().backward()
    assert all(p.grad.dtype == p.dtype for p in rnn.parameters())
    assert_close(output, wanted, roundings=8, dtype=torch.bfloat16 if level == "bfloat16" else torch.float16)


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "mLSTM"])
@pytest.mark.parametrize("shape", [(0, 2), (4, 0)])
def test_empty_input(where, kind, shape):
    output, hidden = make(kind).to(where)(torch.ones(*shape, 3, device=where))
    assert (output.shape, hidden[0][1].shape) == ((*shape, 5), (shape[1], 5))


@pytest.mark.parametrize("kind", ["LSTM", "mLSTM"])
def test_under_torch_compile(kind):
    rnn, x = make(kind, 3, 5, 1), torch.randn(2, 2, 3)
    assert_close(torch.compile(rnn, backend="aot_eager")(x)[0], by_formula(kind, rnn, x)[0])


def test_o2_leaves_the_weights_in_one_buffer_for_cudnn(gpu):
    rnn = amp.initialize(make("LSTM").to(gpu), opt_level="O2", verbosity=0)
    assert len({p.untyped_storage().data_ptr() for p in rnn.parameters()}) == 1


def test_the_first_checkpoint_format_loads():
    saved = torch.load(Path(__file__).parents[1] / "data" / "mlstm-1.pt", weights_only=True)
    rnn = apply_weight_norm(make("mLSTM", bidirectional=True, output_size=2))
    rnn.load_state_dict(saved["model"])
    assert_close(rnn(torch.ones(2, 1, 3))[0], saved["output"])


def with_state(*states):
    rnn = make("LSTM")
    rnn.rnns[0].hidden = list(states)
    return rnn(torch.ones(4, 2, 3))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: make("GRU", output_size=2), ValueError, "must be equal"),
        (lambda: make("LSTM", 3, 0, 1), ValueError, "hidden_size is 0"),
        (lambda: make("LSTM", 3, 5, 0), ValueError, "num_layers is 0"),
        (lambda: make("LSTM", dropout=2), ValueError, "dropout is 2"),
        (lambda: make("LSTM")(torch.ones(4, 3)), ValueError, r"\(time, batch, 3\)"),
        (lambda: make("LSTM").rnns[0](torch.ones(4, 2)), ValueError, r"\(batch, 3\)"),
        (lambda: make("LSTM")(torch.ones(4, 2, 3), tuple(torch.ones(2, 2, 2, 5))), TypeError, "given a state"),
        (lambda: make("GRU", bidirectional=True)(torch.ones(4, 2, 3), torch.ones(4, 2, 5)), TypeError, "given a state"),
        (lambda: with_state(None), ValueError, "has 2 states"),
        (lambda: with_state(torch.ones(2, 1), None), ValueError, r"must have \(2, 5\)"),
        (lambda: stackedRNN(nn.LSTMCell(3, 5)), RuntimeError, "must be an RNNCell"),
        (lambda: stackedRNN(list(make("GRU").rnns), 3), AssertionError, "has 2 cells"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
