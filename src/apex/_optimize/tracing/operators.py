"""The tensor operations that a graph may hold, by name. None has an effect, or a shape that depends on values."""

# Analytic in their arguments, so that agreeing at random points is agreeing everywhere.
ARITHMETIC = frozenset(
    [
        "add",
        "sub",
        "__rsub__",
        "rsub",
        "mul",
        "div",
        "true_divide",
        "__rdiv__",
        "neg",
        "pow",
        "square",
        "sqrt",
        "rsqrt",
        "reciprocal",
    ]
)
CURVES = frozenset(["silu", "gelu", "sigmoid", "tanh", "erf"])
NORM_CORES = frozenset(
    ["mean", "sum", "var_mean", "var", "std", "norm", "linalg_vector_norm", "layer_norm", "rms_norm"]
)
CASTS = frozenset(["to", "type", "type_as", "float", "half", "bfloat16", "double"])
# These cut or add up a dimension, which must then be a fixed one.
CUTS = frozenset(["chunk", "split", "unbind", "narrow"])
MOVES = (
    frozenset(
        [
            "__getitem__",
            "view",
            "view_as",
            "reshape",
            "reshape_as",
            "flatten",
            "unflatten",
            "unsqueeze",
            "squeeze",
            "cat",
            "concat",
            "stack",
            "contiguous",
            "repeat_interleave",
        ]
    )
    | CUTS
)
TRANSPOSES = frozenset(["transpose", "permute", "t", "T", "mT"])
PRODUCTS = frozenset(
    ["linear", "addmm", "matmul", "__matmul__", "mm", "bmm", "baddbmm", "einsum", "scaled_dot_product_attention"]
)
OTHERS = frozenset(
    [
        "dropout",
        "relu",
        "softmax",
        "log_softmax",
        "exp",
        "log",
        "sin",
        "cos",
        "abs",
        "clamp",
        "where",
        "masked_fill",
        "expand",
        "expand_as",
        "repeat",
        "clone",
        "tril",
        "triu",
        "arange",
        "ones",
        "zeros",
        "full",
        "ones_like",
        "zeros_like",
        "outer",
        "eq",
        "ne",
        "lt",
        "le",
        "gt",
        "ge",
        "__eq__",
        "__invert__",
        "__and__",
        "__or__",
        "bool",
    ]
)
KNOWN = ARITHMETIC | CURVES | NORM_CORES | CASTS | MOVES | TRANSPOSES | PRODUCTS | OTHERS
