"""Which benchmarks there are, and where their results lie."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "benchmarks" / "results"  # committed, and shown in the docs
PARTIAL_RESULTS = ROOT / "build" / "benchmarks"

PASSED, MISSED, FAILED, UNFINISHED = "passed", "missed a target", "failed", "unfinished"

_FOLDERS = {
    "ops": """speed small_shapes other_shapes norm_widths batch_norm_shapes layers compiled first_step optimizer_lists
        cpu_adam bfloat16_steps muon rnn nn_head nn_norms nn_rotary nn_mlps nn_float8""",
    "training": """model_step other_models whole_steps step_overhead clients data_parallel bfloat16_training
        float8_training optimizer_training""",
    "tools": "sparsity pyprof_advice pyprof_scale",
}
MODULES = {name: f"benchmarks.{folder}.{name}" for folder, names in _FOLDERS.items() for name in names.split()}
