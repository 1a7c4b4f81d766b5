"""8-bit moments. Their blocks follow each rank's memory, so checkpoints hold their values instead, in bfloat16."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from apex._ops.multi_tensor import codes
from apex._ops.multi_tensor.shards import local_part
from apex.optimizers._storage.formats import MomentFormat

HEADERS = "moment_headers"
_NAMES = {codes.FIRST: "exp_avg", codes.SECOND: "exp_avg_sq"}


class CodedMoment(MomentFormat):
    is_dithered = True

    def loaded(self, parameter: Tensor, saved: Tensor) -> Tensor:
        """As values, until `encoded` has both moments."""
        return MomentFormat(torch.float32).loaded(parameter, saved)


def new_headers(parameter: Tensor) -> Tensor:
    local = local_part(parameter)
    return torch.zeros(codes.header_count(local.numel()), dtype=torch.int32, device=local.device)


def encoded(moments: Mapping[str, Tensor], formats: Mapping[str, MomentFormat]) -> dict[str, Tensor]:
    """The entries that take the place of those `moments` whose format is 8-bit."""
    m, v = (local_part(moments[name]) for name in _NAMES.values())
    first, second = (formats.get(name) is CODED_MOMENT for name in _NAMES.values())
    found, headers = codes.encode(m if first else None, v, second, None)
    state = {_NAMES[column]: torch.empty_like(moments[_NAMES[column]], dtype=torch.uint8) for column in found}
    for column, values in found.items():
        local_part(state[_NAMES[column]]).copy_(values)
    return {**state, HEADERS: headers}


@torch.no_grad()
def decoded(state: Mapping[str, Any], device: str | None = None) -> dict[str, Any]:
    """A parameter's state with bfloat16 values in the place of codes. Those that are no DTensors go to `device`."""
    if HEADERS not in state:
        return dict(state)
    values = {name: value for name, value in state.items() if name != HEADERS}
    coded = [name for name in _NAMES.values() if state[name].dtype == torch.uint8]
    values.update((name, torch.empty_like(state[name], dtype=torch.bfloat16)) for name in coded)
    (m, v), (m_out, v_out) = ([local_part(each[name]) for name in _NAMES.values()] for each in (state, values))
    if v.dtype == torch.uint8:
        codes.decode_second(v, state[HEADERS], v_out)
    if m.dtype == torch.uint8:
        codes.decode_first(m, state[HEADERS], v_out, m_out)
    return values | {name: values[name].to(device) for name in coded if type(values[name]) is Tensor}


CODED_MOMENT = CodedMoment(torch.uint8)
