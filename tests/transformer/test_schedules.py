import contextlib
import copy
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from apex.transformer import parallel_state as state
from apex.transformer.enums import ModelType
from apex.transformer.pipeline_parallel import build_model, get_forward_backward_func, schedules, utils
from apex.transformer.pipeline_parallel import p2p_communication as p2p
from apex.transformer.pipeline_parallel.schedules.common import backward_step, forward_step
from support import assert_close
from support.ranks import the_device
from support.transformer import check_on_ranks, pretend

SHAPE = (1, 3)
OPTIONS = {"forward_only": False, "tensor_shape": SHAPE, "dtype": torch.float64}


class Stage(nn.Linear):
    def __init__(self, **roles):
        super().__init__(3, 3, dtype=torch.float64)
        self.roles = roles

    def set_input_tensor(self, tensors):
        self.received = tensors

    def forward(self, x):
        received, self.received = self.received[0], None
        return super().forward(x if received is None else received).tanh()


def step(batch, model):
    return model(batch[0]), lambda y: (y.sum(), y.detach())


def start(stages, microbatches, chunks=None, split=None):
    state.initialize_model_parallel(1, stages, chunks, split)
    utils.setup_microbatch_calculator(0, None, microbatches, 1, 1)
    return get_forward_backward_func(chunks, stages), [torch.randn(microbatches, 3).to(the_device(), torch.float64)]


def live_activations(rank, microbatches):
    run, batch = start(stages := dist.get_world_size(), microbatches)
    alive, peak = weakref.WeakValueDictionary(), 0

    def counting(batch, model):
        nonlocal peak
        output, loss_func = step(batch, model)
        alive[object()] = output
        peak = max(peak, len(alive))
        return output, loss_func

    run(counting, batch, build_model(Stage, False), **OPTIONS)
    assert (peak, len(alive)) == (min(stages - rank, microbatches), 0)
    peak = 0
    run(counting, batch, build_model(Stage, False), **OPTIONS | {"forward_only": True})
    assert peak == 1


@pytest.mark.parametrize("microbatches", [2, 4, 32])
def test_1f1b_keeps_no_more_activations_than_there_are_stages(microbatches):
    check_on_ranks(4, (live_activations, microbatches))


def large_messages(rank, stages, chunks):
    """Of 8 MB. NCCL buffers small ones, so that sends which wait for each other would go unnoticed."""
    run, _ = start(stages, 2 * stages, chunks)
    models = build_model(Stage, False, chunks)
    for model in models:
        model.load_state_dict(models[0].state_dict())  # all ranks drew the same
    x = torch.randn(2 * stages, 1, 3, dtype=torch.float64).to(the_device())
    rows, layer = 2**23 // 24 + 1, copy.deepcopy(models[0])

    def widening(batch, model):
        return model(batch[0].expand(rows, 1, 3)), lambda y: (y.mean(), None)

    run(widening, [x], models, **OPTIONS | {"tensor_shape": (rows, 1, 3)})
    for _ in range(stages * len(models)):
        x = nn.Linear.forward(layer, x).tanh()
    x.mean().backward()
    dist.all_reduce(total := sum(model.weight.grad for model in models))
    assert_close(total, layer.weight.grad, roundings=100)  # sums over 350,000 rows


@pytest.mark.parametrize("stages", [2, 4])
def test_large_messages_do_not_block_each_other(stages):
    check_on_ranks(stages, (large_messages, stages, None), (large_messages, stages, 2))


def order_of_callbacks(rank, chunks, with_sync_func, expected):
    run, batch = start(2, 4 if chunks else 3, chunks)
    models, events, flags = build_model(Stage, False, chunks), [], []

    @contextlib.contextmanager
    def held():
        events.append("[")
        yield
        events.append("]")

    def logging(batch, model, checkpoints):
        chunk = state.get_virtual_pipeline_model_parallel_rank() or 0
        assert model is models[chunk]
        events.append(f"f{chunk}")
        flags.append(checkpoints)
        output, loss_func = step(batch, model)
        output.register_hook(lambda _: events.append(f"b{state.get_virtual_pipeline_model_parallel_rank() or 0}"))
        return output, loss_func

    def hook(letter):
        return lambda parameters=None: events.append(letter + str(int(bool(parameters) and next(parameters) is last)))

    last = models[-1].weight
    callbacks = {"custom_grad_sync_func": hook("G") if with_sync_func else None, "custom_param_sync_func": hook("P")}
    callbacks |= {"custom_sync_context_handler": held, "num_micro_batches_with_partial_activation_checkpoints": 1}
    reports = run(logging, batch, models, **OPTIONS, **callbacks, unknown=1)
    assert len(reports) == rank * utils.get_num_microbatches()
    assert "".join(events) == expected[rank].replace(" ", "")
    warm_up = (4, 2)[rank] if chunks else 1 - rank
    assert flags == [index % (warm_up + 1) >= 1 for index in range(len(flags))]


def test_when_the_callers_functions_run():
    plain = ["[ f0 f0 b0 f0 b0 ] b0", "[ f0 b0 f0 b0 f0 b0 ] G0"]
    starts = ["[ P0 f0 f0 P1 f1 f1 f0 b1 f0 b1 f1 b0 f1 b0 b1", "[ P0 f0 f0 P1 f1 b1 f1 b1 f0 b0 f0 b0 f1 b1 f1"]
    check_on_ranks(
        2,
        (order_of_callbacks, None, True, plain),
        (order_of_callbacks, 2, False, [start + "] b1 [ b0 ] b0 [ ]" for start in starts]),
        (order_of_callbacks, 2, True, [start + "b1 ] G1 [ b0 b0 ] G0 [ ]" for start in starts]),
    )


def ddp_reduces_once(rank, stages, chunks, find_unused):
    run, batch = start(stages, 4, chunks)
    batch, group, reductions = [batch[0] + state.get_data_parallel_rank()], state.get_data_parallel_group(), []
    alone = build_model(Stage, False, chunks)
    models = [
        nn.parallel.DistributedDataParallel(copy.deepcopy(module), **find_unused, process_group=group)
        for module in alone
    ]
    for model in models:
        model.register_comm_hook(group, lambda group, bucket: reductions.append(1) or allreduce_hook(group, bucket))
    with contextlib.ExitStack() as stack:
        for model in models:
            stack.enter_context(model.no_sync())
        run(step, batch, models, **OPTIONS)
    run(step, batch, models, **OPTIONS | {"forward_only": True})
    assert not reductions
    run(step, batch, alone, **OPTIONS)
    for count in (1, 2):
        run(step, batch, models, **OPTIONS)
        assert len(reductions) == count * len(models)
        for model, module in zip(models, alone):
            dist.all_reduce(total := module.weight.grad.clone(), group=group)
            assert_close(model.module.weight.grad, total / group.size() * (count + 1))


def test_ddp_reduces_once_a_step_and_not_under_the_callers_no_sync():
    unused = {"find_unused_parameters": True}
    cases = [(1, None, {}), (2, None, {}), (2, 2, {}), (2, None, unused), (2, 2, unused)]
    check_on_ranks(4, *[(ddp_reduces_once, *case) for case in cases])


def translate(stage, split, weight, source, target, received):
    """The encoder works on `source`. Each decoder stage also reads its output, which is last in `received`."""
    if stage < split:
        return ((source if stage == 0 else received[0]) @ weight).tanh()
    return ((target if stage == split else received[0]) @ weight).tanh() * received[-1].sum(0)


def encoder_and_decoder(rank, split, returns_both):
    run, _ = start(4, 3, None, split)
    (model,) = build_model(Stage, False, None, ModelType.encoder_and_decoder)
    ends = {"pre_process": rank in (0, split), "post_process": rank in (split - 1, 3)}
    assert model.roles == {**ends, "add_encoder": rank < split, "add_decoder": rank >= split}
    sources, targets = (torch.randn(3, length, 1, 3, dtype=torch.float64).to(the_device()) for length in (5, 2))

    def translating(batch, model):
        output = translate(rank, split, model.weight, batch[0][0], batch[1][0], model.received)
        return [output, model.received[-1]] if returns_both and split <= rank < 3 else output, lambda y: (y.sum(), 0)

    options = OPTIONS | {"tensor_shape": (5, 1, 3)}
    with pytest.raises(RuntimeError, match="decoder_sequence_length"):
        run(translating, [sources, targets], model, **options)
    run(translating, [sources, targets], model, **options, decoder_sequence_length=2)
    weights = [model.weight.detach().clone().requires_grad_() for _ in range(4)]  # all ranks drew the same
    for source, target in zip(sources, targets):
        received = []
        for stage, weight in enumerate(weights):
            received = [translate(stage, split, weight, source, target, received), *received[-1:] * (stage >= split)]
        (received[0].sum() / 3).backward()
    assert_close(model.weight.grad, weights[rank].grad)


def test_the_encoders_output_is_passed_along_the_decoder():
    check_on_ranks(4, *[(encoder_and_decoder, *case) for case in ((1, False), (2, False), (2, True), (3, False))])


def frozen_stage_and_narrow_wire(rank):
    run, batch = start(2, 2)
    (model,) = build_model(lambda **roles: Stage().float().requires_grad_(rank == 1))
    seen = []

    def widening(batch, model):
        seen.append((getattr(utils.unwrap_model(model).received[0], "dtype", None), batch))
        return model(torch.ones(SHAPE, device=the_device())).float(), lambda y: (y.sum(), 0)

    run(widening, whole := iter(batch), model, **OPTIONS | {"dtype": torch.bfloat16})
    assert seen == [(torch.bfloat16 if rank else None, whole)] * 2
    assert (utils.unwrap_model(model).weight.grad is not None) == (rank == 1)


def a_schedule_of_ones_own(rank):
    run, (rows,) = start(2, 2)
    (model,), batch = build_model(Stage, False), [rows[:1]]
    want = run(step, [rows[[0, 0]]], reference := copy.deepcopy(model), **OPTIONS)[:1]
    for form in (lambda x: x, lambda x: [x]):
        model.zero_grad()
        reports, received = [], form(p2p.recv_forward(SHAPE, dtype=torch.float64, async_comm=True))
        output = forward_step(step, batch, model, received, reports, None)
        grad = p2p.send_forward_recv_backward(utils.listify_model(output)[0], SHAPE, dtype=torch.float64)
        grad = backward_step(received, output, form(grad), ModelType.encoder_or_decoder)
        assert isinstance(output, list) == isinstance(grad, list) == isinstance(received, list)
        p2p.send_backward(utils.listify_model(grad)[0], SHAPE)
        assert torch.equal(2 * model.weight.grad, reference.weight.grad)
        assert [report.tolist() for report in reports] == [report.tolist() for report in want]


def neighbours(rank):
    state.initialize_model_parallel(1, size := dist.get_world_size())
    is_first, is_last = rank == 0, rank == size - 1

    def value(of):
        return torch.arange(6.0, device=the_device()).view(3, 2).t() + of % size

    def check(got, of, absent=False):
        assert got is None if absent else torch.equal(got, value(of)) and got.requires_grad

    own, shape = value(rank), (2, 3)
    check(p2p.recv_forward(shape, timers=None), rank - 1, is_first)
    check(p2p.send_forward_recv_backward(own, shape), rank + 1, is_last)
    p2p.send_backward(own, shape)
    p2p.send_forward(own)
    p2p.recv_forward(shape)
    check(p2p.send_forward_recv_forward(own, True, shape, async_comm=True).get(), rank - 1)
    future, handles = p2p.send_backward_recv_backward(own, True, shape, async_comm=True, overlap_p2p_comm=True)
    for handle in handles * 2:
        handle.wait()
    check(future.get(), rank + 1)
    activation, gradient = p2p.send_forward_backward_recv_forward_backward(own, -own, True, True, shape)
    check(activation, rank - 1)
    check(-gradient, rank + 1)
    assert p2p.send_forward_recv_forward(None, False, shape, overlap_p2p_comm=True) == (None, None)
    check(p2p.recv_backward(shape), rank + 1, is_last)
    check(p2p.send_backward_recv_forward(own, shape), rank - 1, is_first)
    p2p.send_forward(own)
    with pytest.raises(TypeError, match="dtyp"):
        p2p.recv_forward(shape, dtyp=torch.half)


PAIR_CHECKS = (frozen_stage_and_narrow_wire, a_schedule_of_ones_own, neighbours)


def test_two_stages():
    check_on_ranks(2, *PAIR_CHECKS)


def test_two_stages_that_share_a_gpu(gpu):
    check_on_ranks(2, *PAIR_CHECKS, (live_activations, 6), (ddp_reduces_once, 1, None, {}), device=gpu)


def test_neighbours_of_three_stages():
    check_on_ranks(3, neighbours)


def test_a_single_stage_is_its_own_neighbour(one_rank):
    neighbours(0)


def test_interleaving_on_one_rank(one_rank):
    _, batch = start(1, 3)
    chunks = [Stage().to(the_device()) for _ in range(2)]
    reports = schedules._forward_backward_pipelining_with_interleaving(step, batch, chunks, **OPTIONS)
    want = nn.Linear.forward(chunks[1], nn.Linear.forward(chunks[0], batch[0]).tanh()).tanh()
    assert_close(torch.cat(reports), want)
    assert_close(chunks[0].weight.grad, *torch.autograd.grad(want.sum() / 3, chunks[0].weight))


def test_a_static_graph_is_refused(one_rank):
    _, batch = start(1, 2)
    model = nn.parallel.DistributedDataParallel(Stage().to(the_device()), static_graph=True)
    with pytest.raises(RuntimeError, match="static_graph"):
        schedules.forward_backward_pipelining_without_interleaving(step, batch, model, **OPTIONS)


def test_a_virtual_size_does_not_hide_the_loss_of_a_single_stage(one_rank):
    run, batch = start(1, 2, 2)
    models = build_model(Stage, True, 2)
    assert utils.unwrap_model(models)[0].roles == {"pre_process": True, "post_process": True}
    assert len(run(step, batch, models, **OPTIONS)) == 2


@pytest.mark.parametrize("stage", [0, 1])
def test_bad_arguments_raise_on_each_stage_before_it_communicates(stage):
    pretend(tensor=(2, 0), pipeline=(2, stage))
    utils.setup_microbatch_calculator(0, None, 3, 1, 1)
    run, model, batch = get_forward_backward_func(None, 2), Stage(), [torch.ones(3, 3, dtype=torch.float64)]
    interleaved = schedules._forward_backward_pipelining_with_interleaving
    for call, error, message in (
        (lambda: get_forward_backward_func(2, 2), RuntimeError, r"\(3\).*\(2\)"),
        (lambda: interleaved(step, batch, [model] * 2, **OPTIONS), RuntimeError, r"\(3\).*\(2\)"),
        (lambda: run(step, batch, model, **OPTIONS, sequence_parallel_enabled=True), AssertionError, r"\(1\).*\(2\)"),
        (lambda: run(step, batch, model, forward_only=True), RuntimeError, "tensor_shape is None"),
        (lambda: run(step, [batch[0][:2]], model, **OPTIONS), AssertionError, "has 2 rows"),
        (lambda: run(step, batch, [model] * 2, **OPTIONS), RuntimeError, "list of 2"),
        (lambda: run(step, batch, nn.ReLU(), **OPTIONS), AttributeError, "set_input_tensor"),
        (lambda: schedules.forward_backward_no_pipelining(step, batch, model, **OPTIONS), RuntimeError, "2 stages"),
        (lambda: build_model(Stage, False, None, ModelType.encoder_and_decoder), RuntimeError, "split rank"),
    ):
        with pytest.raises(error, match=message):
            call()
    assert model.weight.grad is None
    if stage == 0:
        with pytest.raises(RuntimeError, match=r"returned \[\(1, 3\)\].*expects \[\(3, 1\)\]"):
            run(step, batch, model, **OPTIONS | {"tensor_shape": (3, 1)})
    state.set_virtual_pipeline_model_parallel_world_size(3)
    with pytest.raises(RuntimeError, match=r"2 chunks.* is 3"):
        build_model(Stage, False, 2)
