"""For each case of each program: the precision that it trains in, and what of ours it must have called."""

import pytest
from torch import bfloat16, float16, float32

from clients.compare import check

AMP = ["apex.amp.frontend.initialize", "apex.amp.handle.scale_loss"]
ADAM_AND_NORM = ["FusedAdam.step", "FusedLayerNorm.forward"]
T5 = ["FusedAdam.step", "FusedRMSNorm.forward"]
NORMS = "apex.normalization._functional"
CLIPPING = ["amp_C._scaling.multi_tensor_l2norm", "amp_C._scaling.multi_tensor_scale"]
NORM = "apex._ops.row_norm.function.norm_in_function"
WGRAD = "fused_weight_gradient_mlp_cuda.wgrad_gemm_accum"
MEGATRON = ["FusedAdam.step", *CLIPPING, NORM, f"{WGRAD}_fp32"]
CAUSAL = ["scaled_upper_triang_masked_softmax_cuda.forward", "scaled_upper_triang_masked_softmax_cuda.backward"]

CASES = {
    "transformers": {
        "t5_and_adamw_apex_fused": (float32, T5),
        "t5_o1": (float16, [*T5, *AMP]),
        "t5_o2": (float16, [*T5, *AMP, "apex.amp._amp_state.master_params"]),
        "bert_o1_with_torchs_adamw": (float16, AMP),
        "bert_o2_with_torchs_fused_adamw": (float16, AMP),
        "t5_o2_with_checkpointing": (float16, [*T5, *AMP]),
        "t5_o2_resumed": (float16, [*T5, *AMP]),
        "resumed_from_a_run_without_apex": (float32, [*T5, "FusedAdam.load_state_dict"]),
        "t5_loaded_in_float16": (float16, ["FusedRMSNorm.forward"]),
        "t5_under_torchs_amp": (bfloat16, T5),
    },
    "lightning": {
        "o1": (float16, [*AMP, *ADAM_AND_NORM, "apex.amp._amp_state.master_params"]),
        "o2": (float16, [*AMP, *ADAM_AND_NORM, "apex.amp._amp_state.master_params", "apex.amp.frontend.state_dict"]),
        "o2_with_accumulation": (float16, [*AMP, *ADAM_AND_NORM]),
        "o2_with_two_optimizers": (float16, [*AMP, *ADAM_AND_NORM]),
    },
    "mmengine": {
        "o1": (float16, [*AMP, *ADAM_AND_NORM]),
        "o2": (float16, [*AMP, *ADAM_AND_NORM]),
        "o1_in_ddp_with_accumulation": (float16, [*AMP, *ADAM_AND_NORM]),
        "o2_in_ddp": (float16, [*AMP, *ADAM_AND_NORM]),
        "o2_resumed": (float16, [*AMP, *ADAM_AND_NORM, "apex.amp.frontend.load_state_dict"]),
    },
    "ignite": {
        "o1": (float16, [*AMP, "FusedAdam.step"]),
        "o2": (float16, [*AMP, "FusedAdam.step"]),
        "o2_with_accumulation": (float16, [*AMP, "FusedAdam.step"]),
    },
    "timm": {
        "layer_norm": (float32, [f"{NORMS}.fused_layer_norm_affine"]),
        "layer_norm_without_weights": (float32, [f"{NORMS}.fused_layer_norm_affine"]),
        "rms_norm": (float32, [f"{NORMS}.fused_rms_norm_affine"]),
        "rms_norm_without_weights": (float32, [f"{NORMS}.fused_rms_norm"]),
        "fusedsgd": (float32, ["FusedSGD.step"]),
        "fusedadam": (float32, ["FusedAdam.step"]),
        "fusedadamw": (float32, ["FusedAdam.step"]),
        "fusedlamb": (float32, ["FusedLAMB.step"]),
        "fusednovograd": (float32, ["FusedNovoGrad.step"]),
        "o1": (float16, [*AMP, "apex.amp.frontend.load_state_dict"]),
        "o2": (float16, [*AMP, "apex.amp.frontend.load_state_dict"]),
        "o2_with_a_graph_of_the_gradients": (float16, [*AMP, "apex.amp.frontend.load_state_dict"]),
    },
    "pretrained_bert": {
        "float32": (float32, ["FusedLayerNorm.forward", "FusedAdam.step"]),
        "the_fp16_recipe_of_its_examples": (float16, ["FusedLayerNorm.forward", "FP16_Optimizer.step"]),
    },
    "deepspeed": {
        "zero_1": (float32, ADAM_AND_NORM),
        "zero_2": (float32, ADAM_AND_NORM),
        "zero_3": (float32, ADAM_AND_NORM),
        "bfloat16": (bfloat16, ADAM_AND_NORM),
        "zero_2_in_bfloat16": (bfloat16, ADAM_AND_NORM),
        "resumed_from_a_run_without_apex": (float32, [*ADAM_AND_NORM, "FusedAdam.load_state_dict"]),
    },
    "megatron": {
        "float32": (float32, MEGATRON),
        "bfloat16": (bfloat16, [*MEGATRON, *CAUSAL]),
        "float16": (float16, [*MEGATRON, *CAUSAL]),
        "float16_gradients": (float16, [*CAUSAL, f"{WGRAD}_fp16"]),
        "padding_mask": (float16, [*MEGATRON, "scaled_masked_softmax_cuda.forward"]),
        "sgd": (float32, ["FusedSGD.step"]),
        "distributed_optimizer": (float16, [*MEGATRON, *CAUSAL]),
        "memory_efficient_layer_norm": (float32, [*MEGATRON, "RowNorm.kept", "apex._runtime.operation.backward"]),
        "persistent_layer_norm": (float32, ["apex.contrib.layer_norm.layer_norm.forward"]),
        "resumed_from_a_run_without_apex": (float32, [*MEGATRON, "FusedAdam.load_state_dict"]),
        "rms_norm_with_the_documented_cure": (float32, ["FusedAdam.step", *CLIPPING]),
    },
}


@pytest.mark.parametrize(
    ("client", "case"),
    [pytest.param(client, case, marks=pytest.mark.xdist_group(client)) for client in CASES for case in CASES[client]],
)
def test_it_calls_us_and_learns_the_same(client, case):
    check(client, case, *CASES[client][case])
