"""The softmax, rotary embedding and weight gradient that Megatron-LM imports, and the enums."""

import torch

from harness import scenario

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


def differentiate(case, function, x):
    y = function(x)
    y.backward(case.randn(*y.shape, dtype=y.dtype))
    return {"y": y, "dx": x.grad}


def fill_masked(scores, mask):
    return scores.masked_fill(mask, -10000.0)


def random_mask(case, batch, queries, keys):
    mask = case.randint(0, 3, batch, 1, queries, keys) == 0
    mask[..., 0] = False
    return mask


def raised(function):
    try:
        function()
    except Exception as error:
        return type(error).__name__
    return None


# Softmax


@scenario(dtype=[F16, BF16], kind=["causal", "padding", "shared_mask", "no_mask"])
def softmax_fused(case, dtype, kind):
    from apex.transformer import AttnMaskType
    from apex.transformer.functional import FusedScaleMaskSoftmax

    mask_type = AttnMaskType.causal if kind == "causal" else AttnMaskType.padding
    softmax = FusedScaleMaskSoftmax(dtype == F16, dtype == BF16, mask_type, True, None, True, 0.375)
    shape = (2, 4, 20, 20) if kind == "causal" else (2, 2, 8, 36)
    mask = random_mask(case, 2 if kind == "padding" else 1, *shape[2:]) if kind != "no_mask" else None
    if kind == "padding":
        mask[1, 0, 3] = True  # a query that may see nothing
    return differentiate(case, lambda x: softmax(x, mask), case.randn(*shape, dtype=dtype, scale=4.0, grad=True))


@scenario(dtype=[F32, F16, BF16], scale=[None, 0.3])
def softmax_through_mask_func(case, dtype, scale):
    from apex.transformer import AttnMaskType
    from apex.transformer.functional import FusedScaleMaskSoftmax

    def penalise(scores, mask):
        return scores - 2.0 * mask.to(scores.dtype)

    softmax = FusedScaleMaskSoftmax(
        dtype == F16, dtype == BF16, AttnMaskType.padding, False, penalise, bool(scale), scale
    )
    mask = random_mask(case, 3, 5, 7)
    return differentiate(case, lambda x: softmax(x, mask), case.randn(3, 2, 5, 7, dtype=dtype, scale=2.0, grad=True))


@scenario(kind=["padding", "causal"])
def softmax_odd_shape(case, kind):
    from apex.transformer import AttnMaskType
    from apex.transformer.functional import FusedScaleMaskSoftmax

    softmax = FusedScaleMaskSoftmax(True, False, AttnMaskType[kind], True, fill_masked, True, 2.0)
    future = torch.ones(1, 1, 7, 7, dtype=torch.bool, device=case.device).triu(1)
    mask = future if kind == "causal" else random_mask(case, 3, 7, 7)
    return differentiate(case, lambda x: softmax(x, mask), case.randn(3, 1, 7, 7, dtype=F16, grad=True))


@scenario()
def softmax_rules(case):
    import scaled_masked_softmax_cuda
    from apex.transformer import AttnMaskType
    from apex.transformer.functional import FusedScaleMaskSoftmax as Softmax

    shapes = [(2, 4, 32, 32), (2, 2, 32, 32), (2, 4, 20, 20), (2, 4, 16, 16), (1, 4, 132, 132), (1, 3, 32, 32)]
    modules = {kind.name: Softmax(True, False, kind, True, fill_masked, True, None) for kind in AttnMaskType}
    return {
        "fused": {name: [bool(m.is_kernel_available(None, *shape)) for shape in shapes] for name, m in modules.items()},
        "per_block": [scaled_masked_softmax_cuda.get_batch_per_block(8, keys, 2, 2) for keys in (4, 16, 17, 128, 129)],
        "both_halves": raised(lambda: Softmax(True, True, AttnMaskType.padding, True, None, True, None)),
        "scale_in_half": raised(lambda: Softmax(True, False, AttnMaskType.padding, True, None, False, 2.0)),
    }


@scenario(dtype=[F16, BF16], name=["scaled", "scaled_masked", "generic_scaled_masked", "scaled_upper_triang_masked"])
def softmax_module(case, dtype, name):
    module = __import__(f"{name}_softmax_cuda")
    shape = {"generic_scaled_masked": (3, 2, 5, 37), "scaled_upper_triang_masked": (8, 21, 21)}.get(name, (2, 3, 8, 72))
    masks = [random_mask(case, shape[0], *shape[2:])] if name.endswith("scaled_masked") else []
    for mask in masks:
        mask[0, 0, 2] = True
    y = module.forward(case.randn(*shape, dtype=dtype, scale=2.0), *masks, 0.75)
    return {"y": y, "dx": module.backward(case.randn(*shape, dtype=dtype), y, 0.75)}


# Rotary embedding


@scenario(dtype=[F32, F16, BF16], rotary=[12, 6])
def rope(case, dtype, rotary):
    from apex.transformer.functional import fused_apply_rotary_pos_emb

    angles = case.randn(5, 1, 1, rotary, scale=3.0)
    return differentiate(
        case, lambda x: fused_apply_rotary_pos_emb(x, angles), case.randn(5, 2, 3, 12, dtype=dtype, grad=True)
    )


@scenario(dtypes=["float32 float32", "float16 float32", "bfloat16 bfloat16"], transpose=[False, True])
def rope_cached(case, dtypes, transpose):
    from apex.transformer.functional import fused_apply_rotary_pos_emb_cached as apply

    dtype, table_dtype = (getattr(torch, name) for name in dtypes.split())
    cos, sin = case.randn(5, 1, 1, 8, dtype=table_dtype), case.randn(5, 1, 1, 8, dtype=table_dtype)
    x = case.randn(2, 3, 5, 10, dtype=dtype, grad=True)
    result = differentiate(case, lambda x: apply(x.permute(2, 0, 1, 3), cos, sin, transpose), x)
    return {**result, "strides": list(result["y"].stride())}


@scenario(dtype=[F32, BF16])
def rope_packed(case, dtype):
    from apex.transformer.functional import fused_apply_rotary_pos_emb_thd as apply

    bounds = torch.tensor([0, 4, 4, 5, 11], dtype=torch.int32, device=case.device)
    angles = case.randn(9, 1, 1, 6, scale=3.0)
    return differentiate(case, lambda x: apply(x, bounds, angles), case.randn(11, 3, 10, dtype=dtype, grad=True))


@scenario(dtype=[F32, F16])
def rope_2d(case, dtype):
    from apex.transformer.functional import fused_apply_rotary_pos_emb_2d as apply

    tables = [case.randn(1, length, 1, 6) for length in (4, 4, 7, 7)]
    return differentiate(case, lambda x: apply(x, 3, 5, *tables), case.randn(2, 15, 2, 12, dtype=dtype, grad=True))


@scenario()
def rope_module(case):
    import fused_rotary_positional_embedding as module

    x, angles, other = case.randn(4, 2, 3, 8), case.randn(4, 1, 1, 6), case.randn(4, 1, 1, 6)
    bounds = torch.tensor([0, 3, 7], dtype=torch.int32, device=case.device)
    calls = {
        "": (x, angles, False),
        "_cached": (x, angles, other, True),
        "_thd": (case.randn(7, 2, 8), bounds, angles),
        "_2d": (case.randn(2, 3, 2, 2, 8), *[case.randn(1, 3, 1, 4) for _ in range(4)]),
    }
    return {way + form: getattr(module, way + form)(*calls[form]) for way in ("forward", "backward") for form in calls}


# Weight gradient accumulation


@scenario(tolerance=4e-3, dtype=[F32, F16, BF16])
def wgrad_into_fp32(case, dtype):
    import fused_weight_gradient_mlp_cuda as module

    total = case.randn(7, 10)
    module.wgrad_gemm_accum_fp32(case.randn(3, 5, 10, dtype=dtype), case.randn(3, 5, 7, dtype=dtype), total)
    return total


@scenario(dtype=[F16, BF16])
def wgrad_into_half(case, dtype):
    import fused_weight_gradient_mlp_cuda as module

    total = case.randn(7, 10, dtype=dtype)
    module.wgrad_gemm_accum_fp16(case.randn(13, 10, dtype=dtype), case.randn(13, 7, dtype=dtype), total)
    return total


# Enums


@scenario()
def enum_values(case):
    from apex.transformer import enums

    kinds = (enums.LayerType, enums.AttnType, enums.AttnMaskType, enums.ModelType)
    return {kind.__name__: {member.name: member.value for member in kind} for kind in kinds}
