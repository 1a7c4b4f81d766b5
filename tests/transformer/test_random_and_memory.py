import pytest
import torch
import torch.nn.functional as F

from apex.transformer import tensor_parallel
from apex.transformer.tensor_parallel import checkpoint, memory
from apex.transformer.tensor_parallel.random import CheckpointFunction
from support import saved_tensors
from support.ranks import the_device
from support.transformer import pretend


@pytest.fixture
def tracker():
    pretend()
    tensor_parallel.model_parallel_cuda_manual_seed(1)
    return tensor_parallel.get_cuda_rng_tracker()


def draw():
    return torch.rand(4, device=the_device())


def test_states_can_be_saved_and_put_back(tracker):
    states = tracker.get_states()
    with tracker.fork():
        first = draw()
    tracker.set_states({name: state.to(the_device()) for name, state in states.items()})
    with tracker.fork():
        assert torch.equal(draw(), first)


def test_adding_a_state_or_failing_in_one_leaves_the_generator_alone(tracker):
    want = draw()
    tensor_parallel.model_parallel_cuda_manual_seed(1)
    tracker.add("other", 7)
    with pytest.raises(ZeroDivisionError), tracker.fork("other"):
        draw(), 1 / 0
    for name, seed in (("other", 8), ("third", 7)):
        with pytest.raises(ValueError, match="already"):
            tracker.add(name, seed)
    tracker.add("third", 8)
    assert torch.equal(draw(), want)


@pytest.mark.parametrize(
    "run",
    [
        lambda f, *args: checkpoint(f, True, *args),
        checkpoint,
        lambda f, *args: CheckpointFunction.apply(f, False, *args),
    ],
)
def test_checkpoint_replays_autocast_and_every_stream(run, tracker):
    layer, x = torch.nn.Linear(6, 6).to(the_device()), torch.randn(9, 6).to(the_device())

    def block(x, nothing, options):
        with tracker.fork():
            x = F.dropout(layer(x), options["p"])
        return F.dropout(x, 0.5) * torch.rand(6).to(x), "text"

    def outcome(run):
        torch.manual_seed(2)
        tensor_parallel.model_parallel_cuda_manual_seed(2)
        layer.zero_grad()
        with torch.autocast(the_device().type, torch.bfloat16):
            y, _ = run(block, x, None, {"p": 0.3})
        between = block(x, None, {"p": 0.3})[0]
        y.square().sum().backward(retain_graph=True)
        y.square().sum().backward()
        return y, layer.weight.grad, between, block(x, None, {"p": 0.3})[0]

    assert all(map(torch.equal, outcome(run), outcome(lambda f, *args: f(*args))))


def test_checkpoint_keeps_only_the_inputs():
    x = torch.randn(5, requires_grad=True)
    _, saved = saved_tensors(lambda: checkpoint(lambda x: x.exp().sin(), False, x))
    assert {tensor.data_ptr() for tensor in saved if tensor.numel()} <= {x.data_ptr()}


def test_a_buffers_tensors_alias_it_and_stay_usable_in_backward():
    buffer, x = memory.allocate_mem_buff("b", 6, torch.float32, False), torch.ones(2, 2, requires_grad=True)
    loss = buffer.add(x).square().sum()
    assert buffer.add(torch.zeros(2)).data_ptr() == buffer.get_data()[4:].data_ptr()
    loss.backward()
    assert x.grad.eq(2).all() and not buffer.get_data().requires_grad
    for call in (lambda: buffer.add(x.half()[:0]), lambda: memory.allocate_mem_buff("b", 1, torch.float32, False)):
        with pytest.raises(AssertionError, match="'b'"):
            call()
    assert memory.get_mem_buff("b") is buffer
    with pytest.raises(KeyError, match="allocate_mem_buff"):
        memory.get_mem_buff("c")


def test_a_ring_refuses_a_buffer_in_use():
    ring = memory.RingMemBuffer("ring", 2, 4, torch.float32, False)
    (first := ring.get_next_buffer()).add(torch.ones(1))
    assert ring.get_next_buffer() is not first
    with pytest.raises(AssertionError, match="in use"):
        ring.get_next_buffer()
    first.reset()
    assert ring.get_next_buffer() is first
