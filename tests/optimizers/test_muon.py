import copy
import io

import pytest
import torch
from torch import nn

import apex
from apex import amp
from apex.fused_dense import FusedDense
from apex.optimizers import FusedMuon, muon_param_groups
from apex.optimizers._muon import chunks
from support import ROOT, assert_close, no_host_sync
from support.float8 import distance
from support.memory import Budget, FailingAllocations
from support.muon import ERROR, orthogonalised, total_move
from support.optimize import Decoder, tokens
from support.optimizers import are_equal, copies, fill_grads

pytestmark = pytest.mark.filterwarnings("ignore:GradScaler is going to stop")
needs_pytorchs = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="PyTorch has Muon since 2.9")

BF16 = torch.bfloat16
SHAPES = [(16, 48), (40, 8), (16, 48), (1, 9), (0, 4)]


def zeros(device, shapes=SHAPES, dtype=torch.float32):
    return [nn.Parameter(torch.zeros(shape, dtype=dtype, device=device)) for shape in shapes]


def params_of(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def train(optimizer, seeds):
    """Each parameter's gradients."""
    grads = []
    for seed in seeds:
        fill_grads(params_of(optimizer), seed)
        grads.append(copies(p.grad for p in params_of(optimizer)))
        optimizer.step()
        assert are_equal([p.grad for p in params_of(optimizer)], grads[-1])
    return list(zip(*grads))


def check_moves(params, **options):
    optimizer = FusedMuon([{"params": params, **options}], 0.1, 0.0)
    for p, grads in zip(params, train(optimizer, range(2))):
        if p.numel():
            assert distance(p, total_move(grads, **options)) < ERROR


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": False, "momentum": 0.5, "adjust_lr_fn": "match_rms_adamw"},
        {"transposed": True, "momentum": 0.0},
        *({"ns_steps": steps} for steps in (0, 1, 3)),
        {"ns_steps": 8, "ns_coefficients": (1.875, -1.25, 0.375)},
    ],
    ids=str,
)
def test_it_follows_the_formula(device, options):
    check_moves(zeros(device), **options)


@pytest.mark.parametrize("shape", [(136, 200), (200, 136), (128, 192), (67, 131)], ids=str)
def test_matrices_of_several_tiles(kernel_device, shape):
    check_moves(zeros(kernel_device, [shape]))


@pytest.mark.parametrize("shape", [(30, 1024, 1280), (30, 1160, 904), (9, 1024, 512), (9, 901, 999), (3, 768, 768)])
def test_real_sizes(gpu, shape):
    (p,) = zeros(gpu, [shape])
    p.grad = torch.randn_like(p)
    FusedMuon([{"params": [p], "stacked": True}], 0.1, 0.0).step()
    assert distance(p[-1], total_move([p.grad[-1]])) < ERROR


def test_convolutions_and_stacks(device, monkeypatch):
    shapes = [(8, 4, 3, 3), (8, 4, 3, 3), (6, 5, 7)]
    check_moves(zeros(device, shapes), stacked=False)
    last = [nn.Parameter(p.detach().to(memory_format=torch.channels_last)) for p in zeros(device, shapes[:2])]
    check_moves(last, stacked=False)
    check_moves([nn.Parameter(torch.zeros(24, 8, device=device).t())])
    for room in (2**20, 5500, 1):  # for all, for some of a stack, and for less than a matrix
        for name in ("WORK_BYTES", "_CPU_WORK_BYTES"):
            monkeypatch.setattr(chunks, name, room)
        check_moves(zeros(device, [(3, 8, 24), (2, 1, 8, 24)]), stacked=True)


@pytest.mark.parametrize("size", [1e-5, 1.0, 1e12])
@pytest.mark.parametrize("kind", ["rank 1", "rank 4", "constant", "spread", "zero", "zero rows"])
def test_no_gradient_blows_it_up(device, kind, size):
    left, right = (torch.linalg.qr(torch.randn(n, 64))[0] for n in (64, 160))
    values = {"rank 1": torch.arange(64) < 1, "rank 4": torch.arange(64) < 4, "spread": torch.logspace(0, -4, 64)}
    grad = left * values.get(kind, torch.ones(64)) @ right.t()
    grad = {"constant": torch.ones_like(grad), "zero": grad * 0}.get(kind, grad)
    grad[: 9 * (kind == "zero rows")] = 0
    (p,) = zeros(device, [grad.shape])
    p.grad = (grad * size).to(device)
    FusedMuon([p], 1.0, 0.0, 0.0).step()
    got, want = -p.detach().cpu().double(), orthogonalised(grad)
    assert torch.linalg.matrix_norm(got, 2) < 1.25  # the polynomial's largest value is 1.2
    assert not got[grad.eq(0).all(1)].any()
    assert (got * grad).sum().item() == pytest.approx((want * grad).sum().item(), rel=0.08)


@needs_pytorchs
@pytest.mark.parametrize("way", ["class", "optimize"])
def test_it_follows_pytorchs_and_checkpoints_pass_both_ways(device, way):
    def ours(params):
        if way == "class":
            return FusedMuon(params)
        return apex.optimize(nn.ParameterList(params), torch.optim.Muon(params))[1]

    start = [torch.randn(shape, device=device) / 8 for shape in SHAPES[:3]]
    theirs = torch.optim.Muon([nn.Parameter(p.clone()) for p in start], 0.1, 0.3, 0.8)
    for number, make in enumerate((ours, torch.optim.Muon)):
        train(theirs, [number])
        before = copies(params_of(theirs))
        other = make(list(map(nn.Parameter, copies(before))))
        other.load_state_dict(copy.deepcopy(theirs.state_dict()))
        for optimizer in (theirs, other):
            train(optimizer, [5, 6])
        for got, want, earlier in zip(params_of(other), params_of(theirs), before):
            assert distance(got - earlier, want - earlier) < 1.5 * ERROR  # both are off
            assert_close(other.state[got]["momentum_buffer"], theirs.state[want]["momentum_buffer"])
        theirs = other


@needs_pytorchs
def test_optimize_gives_pytorchs_masters_and_takes_a_list():
    model = Decoder()
    matrices, others = ([p for _, p in group["params"]] for group in muon_param_groups(model))
    both = [torch.optim.Muon(matrices, 0.02), torch.optim.AdamW(others)]
    apex.optimize(model, both, precision="bf16", moments="8bit")
    losses, batch = [], tokens()
    for _ in range(5):
        model.zero_grad()
        losses.append(model(batch))
        losses[-1].backward()
        for optimizer in both:
            optimizer.step()
    assert losses[-1] < losses[0] - 0.1 and isinstance(both[0], torch.optim.Muon)
    assert [value.dtype for value in both[0].state[matrices[0]].values()] == [BF16, torch.int16]
    assert "Muon takes our fused step; float32 masters; bfloat16 moments." in str(apex.explain(model))


def whole(device, dtype=torch.float32, **options):
    torch.manual_seed(0)
    params = [nn.Parameter(torch.randn(shape).to(device, dtype)) for shape in [(8, 24), (24, 8), (5,), (9, 4)]]
    groups = [{"params": params[:2]}, {"params": params[2:], "use_muon": False, "lr": 0.03}]
    return FusedMuon(groups, 0.1, **options)


def test_a_group_may_take_adamw(device):
    optimizer = whole(device)
    others = copy.deepcopy(params_of(optimizer)[2:])
    adamw = torch.optim.AdamW(others, 0.03, (0.9, 0.95), weight_decay=0.1)
    for grads in zip(*train(optimizer, range(3))[2:]):
        for p, grad in zip(others, grads):
            p.grad = grad
        adamw.step()
    torch.testing.assert_close(params_of(optimizer)[2:], others)


MODES = {
    "plain": {},
    "masters": {"master_weights": True, "capturable": True},
    "remainders": {"store_param_remainders": True, "clip_grad_norm": 1.0},
    "stochastic": {"stochastic_rounding": True, "exp_avg_dtype": torch.uint8, "exp_avg_sq_dtype": torch.uint8},
}
each_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


@each_mode
def test_a_checkpoint_and_a_copy_resume_exactly(device, mode):
    optimizer, resumed = whole(device, BF16, **mode), whole(device, BF16, **mode)
    train(optimizer, range(2))
    torch.save(optimizer.state_dict(), stream := io.BytesIO())
    for p, source in zip(params_of(resumed), params_of(optimizer)):
        p.data.copy_(source)
    resumed.load_state_dict(torch.load(io.BytesIO(stream.getvalue()), weights_only=True))
    runs = [optimizer, resumed, copy.deepcopy(optimizer)]
    for run in runs:
        train(run, range(2, 4))
    assert all(are_equal(params_of(run), params_of(optimizer)) for run in runs)


def test_the_first_checkpoint_format_resumes():
    saved, optimizer, resumed = torch.load(ROOT / "tests/data/muon-1.pt", weights_only=True), whole("cpu"), whole("cpu")
    for p, source in zip(params_of(resumed), saved["weights"]):
        p.data.copy_(source)
    resumed.load_state_dict(saved["optimizer"])
    train(optimizer, range(4))
    train(resumed, range(2, 4))
    torch.testing.assert_close(params_of(resumed), params_of(optimizer))


@pytest.mark.parametrize("mode", ["master_weights", "store_param_remainders", "stochastic_rounding"])
def test_small_updates_reach_bfloat16_weights(mode):
    p, grad = nn.Parameter(torch.ones(64, 128, dtype=BF16)), torch.randn(64, 128).bfloat16()
    optimizer = FusedMuon([p], 0.004, 0.0, **{mode: True})
    for _ in range(50):
        p.grad = grad
        optimizer.step()
    want = total_move([grad] * 50, 0.004)
    assert ((p.double() - 1) * want).sum().item() / want.square().sum().item() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("way", ["clip", "capturable", "amp"])
def test_loss_scaling_unscales_and_skips_an_overflow(device, way):
    options = {"clip": {"clip_grad_norm": 2.0}, "capturable": {"capturable": True}, "amp": {}}[way]
    optimizer, plain = whole(device, **options), whole(device)
    scaler = torch.amp.GradScaler(device.type, 64.0, enabled=way != "amp")
    if way == "amp":
        amp.initialize(
            nn.ParameterList(params_of(optimizer)), optimizer, opt_level="O0", loss_scale="dynamic", verbosity=0
        )
    for seed in range(3):
        fill_grads(params_of(plain), seed)
        optimizer.zero_grad()
        loss = sum((p * other.grad).sum() for p, other in zip(params_of(optimizer), params_of(plain)))
        loss = loss * (torch.inf if seed == 1 else 1)
        if way == "amp":
            with amp.scale_loss(loss, optimizer) as scaled:
                scaled.backward()
        else:
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if seed != 1:
            nn.utils.clip_grad_norm_(params_of(plain), options.get("clip_grad_norm", 1e9))
            plain.step()
    for got, want, start in zip(params_of(optimizer), params_of(plain), params_of(whole(device))):
        assert distance(got - start, want - start) < ERROR
        torch.testing.assert_close(optimizer.state[got], plain.state[want])


def test_equal_shapes_share_their_launches(kernel_device, launches):
    train(FusedMuon(zeros(kernel_device, [(8, 24)] * 5)), [0])
    assert sorted(launches) == ["_multi_tensor_apply"] * 2 + ["_symmetric_product"] * 16


def test_the_work_space_is_bounded_and_is_had_before_anything_is_written(monkeypatch):
    monkeypatch.setattr(chunks, "_CPU_WORK_BYTES", 2**18)
    train(optimizer := FusedMuon(params := zeros("cpu", [(64, 128)] * 200)), [0])
    with Budget(2**19):
        optimizer.step()
    before = copies([*params, *(state["momentum_buffer"] for state in optimizer.state.values())])
    with pytest.raises(torch.OutOfMemoryError), FailingAllocations(1, least=4096):
        optimizer.step()
    assert are_equal(before, [*params, *(state["momentum_buffer"] for state in optimizer.state.values())])


@each_mode
def test_it_never_waits_and_replays_in_a_graph(gpu, mode):
    eager, graphed = (whole(gpu, BF16, **mode | {"capturable": True}) for _ in range(2))
    for optimizer in (eager, graphed):
        train(optimizer, [0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        graphed.step()
    for rate in (0.1, 0.02):
        for optimizer in (eager, graphed):
            optimizer.param_groups[0]["lr"].fill_(rate)
        graph.replay()
        with no_host_sync():
            eager.step()
    assert are_equal(params_of(graphed), params_of(eager))


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ({"params": [("norm.weight", torch.zeros(3))]}, r"'norm.weight', of shape \(3,\), is no matrix"),
        ({"params": [("mix", torch.zeros(3, 3, 3))]}, "'mix'.*stacked=True or False"),
        ({"params": [("z", torch.zeros(3, 3, dtype=torch.cfloat))]}, "'z'.*complex"),
        ({"ns_steps": 100}, "ns_steps is 100"),
        ({"ns_steps": 2.5}, "ns_steps is 2.5"),
        ({"ns_coefficients": (1, 2)}, "three numbers"),
        ({"adjust_lr_fn": "rms"}, "adjust_lr_fn is 'rms'"),
        ({"momentum": -1}, "momentum is -1"),
    ],
)
def test_a_bad_group_is_named_and_left_out(group, message):
    optimizer = FusedMuon([("first", torch.zeros(2, 2))])
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": [("second", torch.zeros(2, 2))], **group})
    assert len(optimizer.param_groups) == 1


class Experts(nn.Module):
    def __init__(self, is_turned):
        super().__init__()
        for name, shape in (("gate_up_proj", (3, 8, 4)), ("down_proj", (3, 4, 4))):
            setattr(self, name, nn.Parameter(torch.ones(shape).mT.contiguous() if is_turned else torch.ones(shape)))
        self.down_proj_bias = nn.Parameter(torch.ones(3, 4))


def kinds_in(groups):
    options = [tuple(name for name in ("stacked", "transposed") if group.get(name)) for group in groups]
    kinds = [its if group.get("use_muon", True) else "adamw" for group, its in zip(groups, options)]
    return {name: kind for group, kind in zip(groups, kinds) for name, _ in group["params"]}


def test_heads_routers_and_other_layers_are_told_by_more_than_their_place():
    layers = {"head": nn.Linear(4, 2), "router": nn.Linear(4, 3), "dense": FusedDense(4, 4), "last": nn.Linear(4, 4)}
    layers["normed"] = nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 4, 3))
    kinds = kinds_in(muon_param_groups(model := nn.ModuleDict(layers)))
    matrices = ["dense.weight", "last.weight", "normed.parametrizations.weight.original1"]
    assert [name for name, kind in kinds.items() if kind != "adamw"] == matrices
    model.last.weight.data = model.last.weight.data.flatten()
    with pytest.raises(ValueError, match=r"'last\.weight' has been flattened"):
        muon_param_groups(model)


def test_a_group_keeps_its_kind_through_a_checkpoint_without_one_and_is_checked_at_the_step():
    (optimizer := whole("cpu")).param_groups[0]["transposed"] = True
    saved = optimizer.state_dict()
    saved["param_groups"] = [{"params": group["params"], "lr": 0.5} for group in saved["param_groups"]]
    optimizer.load_state_dict(saved)
    first, second = optimizer.param_groups
    assert (first["transposed"], second["use_muon"], second["betas"], second["lr"]) == (True, False, (0.9, 0.95), 0.5)
    second["use_muon"] = True
    with pytest.raises(ValueError, match=r"0 of group 1, of shape \(5,\)"):
        train(optimizer, [0])
    assert not optimizer.state and are_equal(params_of(optimizer), params_of(whole("cpu")))


def test_a_model_is_sorted():
    model = nn.Module()
    model.pos_embed, model.table = nn.Parameter(torch.ones(1, 5, 4)), nn.Embedding(11, 4)
    model.early_head, model.tied = nn.Linear(4, 11, bias=False), nn.Linear(4, 11, bias=False)
    model.tied.weight = model.table.weight
    convolutions = nn.Conv1d(4, 4, 3, bias=False), nn.ConvTranspose2d(4, 4, 3, bias=False)
    model.blocks = nn.ModuleList([*convolutions, Experts(False), Experts(True), nn.Linear(4, 4), nn.Linear(4, 4)])
    model.blocks[-1].requires_grad_(False)
    wanted = dict.fromkeys(["pos_embed", "table.weight", "early_head.weight", "blocks.4.bias"], "adamw")
    wanted |= {"blocks.0.weight": (), "blocks.1.weight": ("transposed",), "blocks.4.weight": ()}
    for block, kind in (("blocks.2", ("stacked",)), ("blocks.3", ("stacked", "transposed"))):
        wanted |= {f"{block}.gate_up_proj": kind, f"{block}.down_proj": kind, f"{block}.down_proj_bias": "adamw"}
    assert kinds_in(groups := muon_param_groups(model, lr=0.5)) == wanted
    assert [group["lr"] for group in FusedMuon(groups, 0.25).param_groups] == [0.25] * 4 + [0.5]
    model.mix = nn.Parameter(torch.ones(4, 4))
    with pytest.raises(ValueError, match=r"'mix', of shape \(4, 4\)"):
        muon_param_groups(model)
    changed = kinds_in(muon_param_groups(model, kinds={"mix": "matrix", "blocks.0.*": "adamw"}))
    assert changed == wanted | {"mix": (), "blocks.0.weight": "adamw"}
    for kinds, message in (({"mix": "adam"}, "is 'adam'"), ({"max": "adamw"}, "no parameter has")):
        with pytest.raises(ValueError, match=message):
            muon_param_groups(model, kinds=kinds)
