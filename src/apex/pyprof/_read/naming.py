"""The Module and Op that a user would call an operator by."""

import functools
import re

import torch

from apex.pyprof._calls import Marker
from apex.pyprof._costs.launches import OURS, op_of
from apex.pyprof._costs.movement import COLLECTIVES
from apex.pyprof._read.spans import Op

_FUNCTIONAL = "torch.nn.functional"
_RENAMED = {
    "cross_entropy_loss": (_FUNCTIONAL, "cross_entropy"),
    "nll_loss_nd": (_FUNCTIONAL, "nll_loss"),
    "lstm_cell": ("LSTMCell", "forward"),
    "gru_cell": ("GRUCell", "forward"),
    "rnn_tanh_cell": ("RNNCell", "forward"),
    "rnn_relu_cell": ("RNNCell", "forward"),
}
_OPERATOR_NAME = re.compile(r"(?!Compiled|record_param_comms)[\w.]+(::[\w.]+)?")  # not torch.compile's own regions


@functools.lru_cache(maxsize=4096)
def is_named(name: str) -> bool:
    """Whether a user would know the operator or Function by this name."""
    return bool(_OPERATOR_NAME.fullmatch(name))


def markers_of(chain: list[Op]) -> list[tuple[Op, Marker]]:
    """The calls in `chain` that the user made: from the outermost to the first operator of a library."""
    ours = next((op for op in chain if op.name.startswith(OURS)), None)
    communicates = any(op.name.startswith(COLLECTIVES) for op in chain)  # even inside an operator, as on a DTensor
    found = []
    for op, inner in zip(chain, (*chain[1:], None)):
        if op.call.mod:
            found.append((op, Marker(op.call.mod, op.call.op, op.call)))
        elif op is ours:
            return [*found, (op, Marker("apex", op_of(op.call), op.call))]
        elif ours or not is_named(op.name) or (communicates and op.name.startswith("aten::")):
            continue
        elif "::" in op.name:
            return [*found, (op, Marker(*_operator_names(op.name, _caller(op)), op.call))]
        elif op.name.startswith("triton_"):
            return [*found, (op, Marker("inductor", re.sub(r"_\d+$", "", op.name), op.call))]
        elif inner is None or inner.call.mod != op.name:  # an autograd Function, unless `wrap` names it better
            found.append((op, Marker(op.name, op.name, op.call)))
    return found


def _caller(op: Op) -> str:
    """The module whose function Python called, where the trace has stacks and they show it."""
    frame = op.thread.frames.at(op.start)
    if frame is None or not frame.name.startswith("<built-in method"):
        return ""
    if frame.parent is not None and "torch/nn/functional.py" in frame.parent.name:
        return _FUNCTIONAL
    return "Tensor" if frame.name.endswith(("Tensor object", "Parameter object")) else ""


@functools.lru_cache(maxsize=4096)
def _operator_names(name: str, caller: str) -> tuple[str, str]:
    library, _, op = name.partition("::")
    if library != "aten":
        return library, op
    owners = {_FUNCTIONAL: torch.nn.functional, "torch": torch, "Tensor": torch.Tensor}
    # `vars` and `dir`, because asking torch for an attribute can import a module.
    homes = [home for home, owner in owners.items() if op in (dir(owner) if home == "Tensor" else vars(owner))]
    if op in ("tanh", "sigmoid"):
        homes.remove(_FUNCTIONAL)
    return _RENAMED.get(op) or (caller if caller in homes else (*homes, "torch")[0], op)
