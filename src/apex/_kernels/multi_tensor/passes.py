"""One launch over many tensors: each program applies a rule to one chunk, found through a table of addresses."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from apex._kernels.launch.dependent import await_previous
from apex._kernels.launch.launcher import DTYPES, Launcher, register_limit
from apex._kernels.multi_tensor import codes, formats, rules

# Codes are bound by arithmetic. 16 elements for each thread share a block's, if its registers leave room for others.
_CODED_CHUNK, _CODED_WARPS, _CODED_REGISTERS = 1024, 2, 96
_TYPES = {**DTYPES, torch.int16: tl.int16}


@triton.jit
def _magnitude_bits(values: tl.tensor) -> tl.tensor:
    """Integers ordered like the magnitudes, with NaN above infinity. A float maximum would drop NaN."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _decoded(m: tl.tensor, v: tl.tensor, headers: tl.tensor, CODED: tl.constexpr) -> tl.tuple:
    first, second = codes.in_blocks(m), codes.in_blocks(v)
    if CODED & 8:
        second = codes.decode_second(second, headers)
    if CODED & 4:
        first = codes.decode_first(first, headers, second if CODED & 8 else codes.kept(second, second))
    return tl.reshape(first, m.shape), tl.reshape(second, v.shape)


@triton.jit
def _encoded(m: tl.tensor, v: tl.tensor, noise: tl.tensor, CODED: tl.constexpr) -> tl.tuple:
    first, second, noise = codes.in_blocks(m), codes.in_blocks(v), codes.in_blocks(noise)
    kept_first, kept_second = codes.kept(first, second), codes.kept(second, second)
    stored, headers = tl.maximum(kept_second, 2.0**-126), 0
    if CODED & 8:
        second, headers, stored = codes.encode_second(kept_second, noise)
    if CODED & 4:
        first, scales = codes.encode_first(kept_first, stored, noise)
        headers += scales
    return (tl.reshape(first, m.shape), tl.reshape(second, v.shape)), headers


@triton.jit
def _apply_rule(
    chunk: tl.tuple,
    scalars: tl.tuple,
    flag: tl.tensor,
    partials: tl.tensor,
    RULE: tl.constexpr,
    TYPES: tl.constexpr,
    READS: tl.constexpr,
    WRITES: tl.constexpr,
    DITHERED: tl.constexpr,
    CODED: tl.constexpr,
    REMAINDERS: tl.constexpr,
    MEASURE: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    addresses, count, start, left, first_number = chunk
    lanes = tl.arange(0, BLOCK)
    mask = lanes < (left // 8 * 8 if WIDE else left)
    pointers: tl.tuple = ()
    values: tl.tuple = ()
    for i in tl.static_range(len(TYPES)):
        value = tl.zeros((BLOCK,), tl.float32)
        if TYPES[i] is None:
            pointers += (addresses,)  # holds the place of a list that is absent
        else:
            pointer = tl.load(addresses).to(tl.pointer_type(TYPES[i])) + start
            if WIDE:
                pointer = tl.multiple_of(pointer, 16)
            if (READS >> i) & 1:
                value = tl.load(pointer + lanes, mask, other=0)
                if TYPES[i] != tl.int16 and not (CODED >> i) & 1:
                    value = value.to(tl.float32)
            pointers += (pointer,)
            addresses += count
        values += (value,)
    if REMAINDERS:
        values = (values[0], formats.join(values[1], values[len(TYPES) - 1])) + values[2:]  # noqa: RUF005
    if CODED & (READS | WRITES):
        blocks = tl.arange(0, BLOCK // codes.BLOCK)[:, None]
        headers = tl.load(addresses).to(tl.pointer_type(tl.int32)) + start // codes.BLOCK + blocks
        has_header = blocks * codes.BLOCK < left
        values = values[:2] + _decoded(values[2], values[3], tl.load(headers, has_header, 0), CODED) + values[4:]
    results, measured = RULE(values, scalars)
    if DITHERED:
        noise = formats.mix(first_number + lanes)
    if CODED & WRITES:
        moments, new_headers = _encoded(results[2], results[3], noise, CODED)
        results = results[:2] + moments + results[4:]
        tl.store(headers, new_headers, has_header)
    for i in tl.static_range(len(TYPES)):
        if (WRITES >> i) & 1:
            if REMAINDERS and i == 1:
                result = formats.high_half(results[1], 0x8000)
            elif TYPES[i] == tl.int16:
                result = formats.low_half(results[1])
            elif (CODED >> i) & 1:
                result = results[i]
            elif (DITHERED >> i) & 1:
                result = formats.dithered(results[i], noise, i)
            else:
                result = formats.nearest(results[i], TYPES[i])
            tl.store(pointers[i] + lanes, result, mask)
    for i in tl.static_range(len(measured)):
        inside = tl.where(mask, measured[i], 0.0)
        partial = i * tl.num_programs(0).to(tl.int64) + tl.program_id(0)
        if MEASURE == "norm":
            tl.store(partials + partial, tl.sum(inside * inside))
        elif MEASURE == "peak":
            tl.store(partials + partial, tl.max(_magnitude_bits(inside)).to(tl.float32, bitcast=True))
        elif flag is not None:
            tl.store(flag, 1, tl.max(_magnitude_bits(inside)) >= 0x7F800000)


@Launcher
@triton.jit(do_not_specialize=["count"])
def _multi_tensor_apply(
    owners: tl.tensor,
    table: tl.tensor,
    addresses: tl.tensor,
    count: tl.tensor,
    arguments: tl.tuple,
    per_tensor: tl.tuple,
    noise: tl.tuple,
    skip: tl.tensor,
    flag: tl.tensor,
    partials: tl.tensor,
    RULE: tl.constexpr,
    TYPES: tl.constexpr,
    READS: tl.constexpr,
    WRITES: tl.constexpr,
    DITHERED: tl.constexpr,
    CODED: tl.constexpr,
    REMAINDERS: tl.constexpr,
    MEASURE: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_previous(EARLY)
    tensor = tl.load(owners + tl.program_id(0))
    proceed = True if skip is None else tl.load(skip) == 0
    start = (tl.program_id(0) - tl.load(table + tensor)) * BLOCK
    left = tl.minimum(tl.load(table + count + 1 + tensor) - start, BLOCK).to(tl.int32)
    scalars: tl.tuple = ()
    for i in tl.static_range(len(arguments)):
        scalars += (rules.as_scalar(arguments[i]),)
    first_number = start.to(tl.int32)
    if per_tensor is not None or noise is not None:
        position = tl.load(table + 2 * count + 1 + tensor)
    if noise is not None:
        step = rules.as_scalar(noise[1]).to(tl.int32)
        first_number += tl.load(noise[0] + position) + formats.mix(step)
    if per_tensor is not None:
        for i in tl.static_range(len(per_tensor)):
            scalars += (tl.load(per_tensor[i] + position).to(tl.float32),)
    addresses += tensor
    uneven = left.to(tl.int64) * 2
    address = addresses
    for i in tl.static_range(len(TYPES)):
        if TYPES[i] is not None:
            if ((READS | WRITES) >> i) & 1:
                uneven |= tl.load(address)
            address += count
    chunk = (addresses, count, start, left, first_number)
    if proceed:
        # 128-bit accesses need every address to be a multiple of 16, and the length one of 8.
        if uneven & 15 == 0:
            _apply_rule(
                chunk, scalars, flag, partials,
                RULE, TYPES, READS, WRITES, DITHERED, CODED, REMAINDERS, MEASURE, BLOCK, True,
            )  # fmt: skip
        else:
            _apply_rule(
                chunk, scalars, flag, partials,
                RULE, TYPES, READS, WRITES, DITHERED, CODED, REMAINDERS, MEASURE, BLOCK, False,
            )  # fmt: skip


@Launcher
@triton.jit(do_not_specialize=["count"])
def _multi_tensor_combine(
    partials: tl.tensor,
    table: tl.tensor,
    count: tl.tensor,
    each: tl.tensor,
    total: tl.tensor,
    flag: tl.tensor,
    MEASURE: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Combines the chunks' partial results, in a fixed order: those of one tensor or, in the first program, all."""
    await_previous(EARLY)
    tensor = tl.program_id(0) - (0 if total is None else 1)
    chunks = tl.load(table + count)
    first = tl.load(table + tl.maximum(tensor, 0))
    end = tl.load(table + tl.where(tensor < 0, count, tensor + 1))
    partials += tl.program_id(1) * chunks
    combined = tl.zeros((BLOCK,), tl.float32 if MEASURE == "norm" else tl.int32)
    while first < end:
        values = tl.load(partials + first + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < end - first, other=0.0)
        combined = combined + values if MEASURE == "norm" else tl.maximum(combined, _magnitude_bits(values))
        first += BLOCK
    result = tl.sqrt_rn(tl.sum(combined)) if MEASURE == "norm" else tl.max(combined).to(tl.float32, bitcast=True)
    if total is not None:
        tl.store(total + tl.program_id(1), result, tensor < 0)
    if each is not None:
        tl.store(each + tl.program_id(1) * count + tensor, result, tensor >= 0)
    if flag is not None:
        tl.store(flag, 1, _magnitude_bits(result) >= 0x7F800000)


def chunk_size(bytes_read: int, reduces: bool) -> int:
    """For a program that reads this many bytes per element: 8 to 16 KiB in all, and more to repay a reduction."""
    return 4096 if bytes_read <= 4 else 2048 if bytes_read <= 8 or reduces else 1024


class Pass:
    """A rule, specialised for lists of given dtypes. None stands for a list that is absent."""

    def __init__(
        self,
        rule: str,
        dtypes: Sequence[torch.dtype | None],
        reads: Sequence[int],
        writes: Sequence[int],
        dithered: Sequence[int],
        coded: Sequence[int],
        has_remainders: bool,
        measure: str | None,
    ) -> None:
        sizes = {i: dtype.itemsize for i, dtype in enumerate(dtypes) if dtype is not None}
        if has_remainders := has_remainders and 1 in reads:
            reads = (*reads, len(dtypes) - 1)
        self.chunk = chunk_size(sum(sizes.get(i, 0) for i in reads), measure in ("norm", "peak"))
        options = {}
        if set(coded) & set(reads):
            self.chunk, options = _CODED_CHUNK, register_limit(_CODED_REGISTERS, _apply_rule)
            options["num_warps"] = _CODED_WARPS
        self._apply = _multi_tensor_apply.bind(
            RULE=getattr(rules, rule),
            TYPES=tuple(dtype and _TYPES[dtype] for dtype in dtypes),
            READS=sum(1 << i for i in reads if i in sizes),
            WRITES=sum(1 << i for i in writes if i in sizes),
            DITHERED=sum(1 << i for i in dithered),
            CODED=sum(1 << i for i in coded),
            REMAINDERS=has_remainders,
            MEASURE=measure,
            BLOCK=self.chunk,
            **options,
        )
        self._combine_each = _multi_tensor_combine.bind(MEASURE=measure, BLOCK=2048)
        self._combine_all = _multi_tensor_combine.bind(MEASURE=measure, BLOCK=8192, num_warps=8)

    def apply(self, device: torch.device, chunks: int, *arguments: Any) -> None:
        """The arguments are those of `_multi_tensor_apply`.

        `owners` gives each chunk's tensor. `table` holds each tensor's first chunk and then the number of chunks, each
        tensor's size, and each one's position in the `per_tensor` vectors. `addresses` holds one list after another,
        and last the headers of any codes.
        """
        self._apply(device, (chunks,), *arguments)

    def combine(
        self,
        partials: torch.Tensor,
        table: torch.Tensor,
        count: int,
        each: torch.Tensor | None,
        total: torch.Tensor | None,
        flag: torch.Tensor | None,
    ) -> None:
        """Fills `each` (measures, count) and `total` (measures,) from `partials` (measures, chunks)."""
        grid = ((0 if each is None else count) + (total is not None), partials.shape[0])
        combine = self._combine_each if total is None else self._combine_all
        combine(partials.device, grid, partials, table, count, each, total, flag)
