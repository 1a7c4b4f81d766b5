"""Operators that only move data: copies, lookups and collectives."""

import functools

from apex.pyprof._calls import Call, TensorSpec, itemsize
from apex.pyprof._costs.elementwise import of_first, per_element
from apex.pyprof._costs.registry import BY_PREFIX, FORMULAS, Cost, Formula, aten

COLLECTIVES = ("c10d::", "nccl::")  # the second is for a kernel that no operator of c10d launched
COLLECTIVE_RECORD = "record_param_comms"

aten("clone gather", "copy", whole=True)(functools.partial(of_first, 0, 2))
aten("fill zero", "copy", whole=True)(functools.partial(of_first, 0, 1))


def cast(source: TensorSpec, dtype: str) -> Cost:
    return Cost(0, source.nbytes + source.numel * itemsize(dtype), {"T": source.shape}, (source.dtype, dtype))


@aten("copy", "copy")
def _copy(call: Call) -> Cost:
    target, source = call.args[:2]
    return cast(TensorSpec(target.shape, source.dtype), target.dtype)


@aten("cat", "copy", whole=True)
def _cat(call: Call) -> Cost:
    parts = call.args[0]
    return Cost(0, 2 * sum(t.nbytes for t in parts), {"T": [t.shape for t in parts]}, (parts[0].dtype,))


def embedding(indices: TensorSpec, table: TensorSpec, is_backward: bool) -> Cost:
    moved = (2 + is_backward) * table.itemsize * indices.numel * table.shape[1]
    return Cost(0, indices.nbytes + moved, {"I": indices.shape, "E": table.shape}, (table.dtype,))


@aten("embedding", "copy", whole=True)
def _embedding(call: Call) -> Cost:
    return embedding(call.args[1], call.args[0], False)


@aten("embedding_dense_backward", "copy", whole=True)
def _embedding_backward(call: Call) -> Cost:
    gradient, indices, entries = call.args[:3]
    return embedding(indices, TensorSpec((entries, gradient.shape[-1]), gradient.dtype), True)


@aten("index_select", "copy", whole=True)
def _index_select(call: Call) -> Cost:
    x, dim, index = call.args[:3]
    result = x.nbytes // x.shape[dim] * index.numel
    return Cost(0, 2 * result + 8 * index.numel, {"T": x.shape, "D": dim, "I": index.numel}, (x.dtype,))


@aten("masked_select masked_scatter", "copy", whole=True)
def _masked(call: Call) -> Cost:
    x = call.args[0]
    return per_element(x, 0, 0)._replace(bytes=2 * x.nbytes + x.numel)


@aten("nonzero", "copy", whole=True)
def _nonzero(call: Call) -> Cost:
    x = call.args[0]
    return per_element(x, 0, 0)._replace(bytes=x.nbytes + 8 * x.numel * len(x.shape))


@aten("randperm", "copy", whole=True)
def _randperm(call: Call) -> Cost:
    count = int(call.args[0])
    return Cost(3 * count, 8 * count, {"N": count}, ("int64",))


def _collective(call: Call) -> Cost:
    """The larger of the input and the output."""
    sides = [side if type(side) is list else [side] for side in call.args if type(side) in (list, TensorSpec)]
    larger = max(sides, key=lambda side: sum(t.nbytes for t in side))
    return Cost(0, sum(t.nbytes for t in larger), {"T": [t.shape for t in larger]}, (larger[0].dtype,))


# NCCL's record has the dtype and both sizes, which the lists of the operator around it lack.
FORMULAS[COLLECTIVE_RECORD] = Formula(_collective, "collective")
BY_PREFIX.update(dict.fromkeys(COLLECTIVES, FORMULAS[COLLECTIVE_RECORD]))
