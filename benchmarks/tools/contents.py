"""The tables of the benchmarks page and the README, by the names in their markers."""

from benchmarks.tools.tables import Column, Table, rivals

PAIR = {"apex": "Reapex", "torch": "PyTorch"}
PEERS = PAIR | {"compile": "torch.compile", "liger": "Liger"}
DEVICE, LOOP, BOTH, STEP = "{gpu:,.1f}", "{loop:,.0f}", "{gpu:,.0f} / {loop:,.0f}", "{ms:.1f} ({peak_GiB:.1f})"
FLOOR, BATCH, SHARE = Column("floor", "{floor:,.0f}"), Column("batch", "{batch}"), Column("ours over it", "{share:.2f}")

BF16 = {
    "apex": "apex.optimize",
    "apex+blocks": "with compiled blocks",
    "bf16+blocks": "torch.compile, blocks",
    "bf16+compile": "torch.compile, whole",
    "bf16+liger": "Liger",
}
FP8 = {"apex": "our bfloat16", "apex+fp8": "our fp8", "bf16+ao+blocks": "torchao"}
OPERATIONS = [FLOOR, *rivals(BOTH, PEERS), *rivals("{gpu:,.0f}", {"nvidia": "NVIDIA Apex, device"})]
WIDTHS = rivals("{over_floor:.2f}", PEERS)
NEAR_THE_FLOOR = [Column("floor", "{floor:.1f}"), *rivals(DEVICE, PEERS)]
LOSSES = [
    *(Column(f"seed {seed}", "{loss:.4f}", (f"seed {seed}",)) for seed in range(3)),
    Column("mean", "{mean:.4f}"),
    Column("over the same seeds", "{above:+.1%} against {against}"),
]
CHANGE = [
    Column("at stake", "{at_stake:.2f}"),
    *rivals("{ms:.2f} / {kernels_ms:.2f}", {k: k for k in ("before", "after")}),
]

TABLES = {
    "models": Table(
        "model_step",
        "model",
        [
            BATCH,
            *rivals(STEP, BF16),
            Column("our device time", "{device_ms:.1f}", ("apex",)),
            Column("our cold first step, s", "{first_s:.1f}", ("apex",)),
        ],
    ),
    "other-models": Table(
        "other_models", "model", [BATCH, *rivals(STEP, {"apex": "apex.optimize", "bf16": "untouched, in bfloat16"})]
    ),
    "fp8-models": Table("model_step", "model", rivals(STEP, FP8), "((?:llama|qwen).*)"),
    "fp8-layers": Table(
        "nn_float8", "layer", rivals("{gpu:,.0f}", {"bf16": "bfloat16", "fp8": "fp8", "by row": "fp8 by row"})
    ),
    "fp8-casts": Table(
        "nn_float8",
        "cast",
        [FLOOR, Column("Reapex", "{gpu:.0f}"), Column("over the floor", "{over_floor:.2f}")],
        "cast of (.*)",
    ),
    "fp8-training": Table("float8_training", "final validation loss", LOSSES),
    "head": Table(
        "nn_head",
        "tokens × features × classes",
        [
            Column("its three products", "{ms:.2f}", ("products",)),
            *rivals(
                "{ms:.2f} ({extra_GiB:.2f})",
                {
                    "apex": "Reapex",
                    "eager": "PyTorch",
                    "compile": "torch.compile",
                    "liger": "Liger",
                    "pytorch": "PyTorch, chunked",
                },
            ),
        ],
    ),
    "nn-norms": Table("nn_norms", "case", NEAR_THE_FLOOR),
    "nn-rotary": Table("nn_rotary", "case", NEAR_THE_FLOOR),
    "nn-mlps": Table(
        "nn_mlps",
        "rows × features × hidden",
        [
            Column("our passes over their floor", "{over_floor:.2f}", ("passes",)),
            *rivals("{gpu:,.0f} ({kept_MiB:.0f})", PEERS),
        ],
    ),
    "whole-steps": Table(
        "whole_steps",
        "model",
        [
            BATCH,
            *rivals(STEP, {"torch": "PyTorch", "O1": "Reapex O1", "O2": "Reapex O2"}),
            *(Column(f"NVIDIA {level}", STEP, ("nvidia", level)) for level in ("O1", "O2")),
            Column("PyTorch in NVIDIA's run", "{ms:.1f}", ("nvidia", "torch")),
        ],
    ),
    "step-overhead": Table(
        "step_overhead",
        "recipe",
        [Column(key, "{host:,.0f}", (key,)) for key in ("2 tensors", "200 tensors")],
    ),
    "optimizers": Table("speed", "case", OPERATIONS, "optimizer (.*)"),
    "optimizer-lists": Table(
        "optimizer_lists",
        "optimizer",
        [
            Column("2,000 tensors", BOTH, ("few",)),
            Column("20,000 tensors", BOTH, ("many",)),
            Column("growth", "{gpu:.1f} / {loop:.1f}", ("growth",)),
        ],
    ),
    "cpu-adam": Table("cpu_adam", "parameters", rivals("{ms:.2f}", PAIR)),
    "norms": Table("speed", "case", OPERATIONS, "norm (.*)"),
    "losses-and-layers": Table("speed", "case", OPERATIONS, "(?!optimizer|norm)(.*)"),
    "layers": Table("layers", "case", [*rivals(LOOP, PAIR), Column("PyTorch's way", "{way}")]),
    "small-shapes": Table("small_shapes", "case", [*rivals(LOOP, PAIR), SHARE]),
    "compiled": Table(
        "compiled",
        "case",
        [
            *rivals("{gpu:,.0f}", {"apex": "alone: kernels", "compile": "compiler"}, ("alone",)),
            *rivals("{gpu:,.0f}", {"apex": "in a block: kernels", "compile": "compiler"}, ("block",)),
        ],
    ),
    "layer-norm-widths": Table("norm_widths", "layer norm", WIDTHS, "layer (.*)"),
    "rms-norm-widths": Table("norm_widths", "RMS norm", WIDTHS, "rms (.*)"),
    "other-shapes": Table("other_shapes", "case", rivals(DEVICE, PEERS)),
    "batch-norm-shapes": Table("batch_norm_shapes", "case", [FLOOR, *rivals(BOTH, PAIR)]),
    "first-step": Table(
        "first_step",
        "operation",
        [
            Column("first use, s", "{seconds:.1f}"),
            Column("its kernels", "{kernels}"),
            Column("kernels added by 100 shapes", "{added}"),
            Column("by 100 more", "{added_again}"),
        ],
    ),
    "bfloat16-steps": Table(
        "bfloat16_steps",
        "mode",
        [
            *rivals(BOTH, {"step": "device / loop, µs"}),
            Column("over the floor", "{over_floor:.2f}", ("step",)),
            *rivals("{bytes_held:.1f}", {"step": "bytes held"}),
        ],
        rows_compete=True,
    ),
    "bfloat16-training": Table("bfloat16_training", "final validation loss", LOSSES),
    "muon": Table("muon", "model", rivals(BOTH + " ({work_GiB:.2f})", {"apex": "FusedMuon", "torch": "PyTorch"})),
    "optimizer-training": Table("optimizer_training", "final validation loss", LOSSES),
    "data-parallel": Table(
        "data_parallel",
        "recipe",
        [
            Column("step, ms", "{ms:.0f}", contest="all"),
            Column("peak GiB", "{peak_GiB:.1f}", contest="all"),
            Column("collectives", "{calls}"),
            Column("MiB in them", "{MiB:.1f}"),
        ],
        rows_compete=True,
    ),
    "clients": Table(
        "clients", "library, model", rivals(STEP, {"without": "without", "with": "with", "O1": "at O1", "O2": "at O2"})
    ),
    "permutation-published": Table(
        "sparsity",
        "columns in a group, escapes",
        [
            Column("ours", "{kept:.3f}"),
            Column("NVIDIA's published", "{kept_by_nvidia:.3f}"),
            Column("our seconds", "{seconds:.2f}"),
        ],
        "published (.*)",
    ),
    "permutation-resnet": Table(
        "sparsity",
        "model",
        [
            Column("seconds", "{seconds:.1f}"),
            Column("layers permuted, missed", "{permuted}, {missed}"),
            Column("magnitude kept: plain", "{kept_plain:.2%}"),
            Column("permuted", "{kept_permuted:.2%}"),
            Column("the float64 output moves by", "{output_moved:.0e} of its norm"),
        ],
        "(resnet50)",
    ),
    "sparse-inference": Table(
        "sparsity",
        "rows × width",
        rivals(LOOP, {"dense": "dense", "sparse": "sparse", "strided": "with `contiguous=False`"}),
        "inference (.*)",
    ),
    "rnn": Table("rnn", "steps, batch, width, layers", [*rivals(LOOP, PAIR), SHARE]),
    "advice-on-gpt": Table(
        "pyprof_advice",
        "change",
        [*CHANGE, Column("in the graph: without it, with it", "{without:.2f}, {with:.2f}", ("in_the_graph",))],
        "gpt (.*)",
    ),
    "hints": Table("pyprof_advice", "hint", CHANGE, "hint (.*)"),
    "large-traces": Table(
        "pyprof_scale",
        "events",
        [Column("file, MB", "{file_MB:,.0f}"), Column("seconds", "{seconds:.1f}"), Column("peak MB", "{peak_MB:,.0f}")],
    ),
    "headline-models": Table(
        "model_step",
        "model",
        [
            *rivals(STEP, {key: BF16[key] for key in BF16 if key != "apex+blocks"}),
            *(
                column._replace(contest="fp8")
                for column in rivals(STEP, {"apex+fp8": "ours in fp8", "bf16+ao+blocks": "torchao's fp8"})
            ),
        ],
    ),
    "headline-operations": Table(
        "speed",
        "operation",
        [*rivals("{gpu:,.0f}", PEERS | {"nvidia": "NVIDIA Apex"}), Column("bandwidth floor", "{floor:,.0f}")],
        "optimizer (adam bert-large)|(norm layer 32768 4096|cross_entropy 8192 50257)",
    ),
}
