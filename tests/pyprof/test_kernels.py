"""GPU traces written by hand, where every figure is known."""

import pytest

from apex.pyprof._kernel_names import shorten
from apex.pyprof._show.cards import CARDS, card_named
from support.pyprof import FLOAT, GpuTrace, output, pick, table

SQUARE = (4096, 4096)


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("void at::native::(anonymous namespace)::soft<8, c10::Half, (bool)1>(c10::Half*, int)", "soft"),
        ("void cudnn::detail::bn<float, (int)512>(float, at::cuda::Info<float>)", "cudnn::detail::bn"),
        ("std::enable_if<!(false), void>::type internal::gemvx::kernel<int>(Params<int>)", "internal::gemvx::kernel"),
        ("void splat::repeat::kernel(int)", "splat::repeat::kernel"),
        ("_row_norm_forward", "_row_norm_forward"),
    ],
)
def test_short_names(name, short):
    assert shorten(name) == short


def test_a_cost_goes_to_the_longest_kernel_that_does_the_work(tmp_path):
    trace = GpuTrace()
    arguments = ((8, 16, 10, 10), (32, 16, 3, 3), (32,), [1, 1], [0, 0], [1, 1], False, [0, 0], 1)
    with trace.op("aten::conv2d"), trace.op("aten::convolution", *arguments):
        with trace.op("aten::cudnn_convolution"):
            trace.kernel("cudnn::nchwToNhwcKernel<__half>(int)", 50)
            trace.kernel("offsets", 1)
            trace.kernel("sm90_xmma_fprop_implicit_gemm", 20)
        trace.call("add_", (8, 32, 8, 8), (1, 32, 1, 1), 1)
    flops = str(2 * 8 * 32 * 64 * 16 * 9)
    assert pick(table(trace.save(tmp_path)), "Sub Op FLOPs TC") == [
        ("0", "conv2d", "0", "-"),
        ("1", "conv2d", "0", "-"),
        ("2", "conv2d", flops, "1"),
        ("3", "conv2d", "16384", "-"),
    ]


def test_backward_finds_the_latest_forward_call_by_its_number(tmp_path):
    trace = GpuTrace()
    for label in "ab":
        with trace.span("user_annotation", f"layer:{label}"), trace.op("aten::linear", (4, 6), (3, 6), (3,), seq=7):
            trace.call("mm", (4, 6), (6, 3), seq=8)
            trace.call("add_", (4, 3), (3,), seq=9)
    with trace.op("autograd::engine::evaluate_function: AddBackward0", seq=9):
        trace.call("sum", (4, 3))
    assert pick(table(trace.save(tmp_path))[2:], "Direction Layer SeqId AltSeqId Op Params") == [
        ("fprop", "b", "8", "7", "linear", "M=3,N=4,K=6,fp16,"),
        ("fprop", "b", "9", "7", "bias", "M=3,N=4,fp16,"),
        ("bprop", "b", "9", "7", "bias", "M=3,N=4,fp16,"),
    ]


@pytest.mark.parametrize(
    ("kernel", "dtype", "duration", "expected"),
    [
        ("volta_h884gemm_128x64", "c10::Half", 10**4, "1"),
        ("nvjet_tst_128x256", "c10::BFloat16", 10**4, "1"),
        ("sm80_xmma_gemm_f32f32_ffma", FLOAT, 10**4, "0"),
        ("Cijk_Alik_Bljk_BBS_BH_Bias_AS_SAV_UserArgs_MT64x16x64_MI16x16x1_SN", "c10::BFloat16", 10**4, "1"),
        ("Cijk_Ailk_Bljk_SB_MT64x64x16_SN_ISA906", FLOAT, 10**4, "0"),
        ("void ck::kernel_gemm_xdl_cshuffle_v3<int>(int)", "c10::Half", 10**4, "1"),
        ("a_new_name", "c10::Float8_e4m3fnuz", 10**4, "1"),
        ("a_new_name", FLOAT, 10**4, "0"),
        ("a_new_name", FLOAT, 10**3, "1"),  # 137 TFLOP/s
    ],
)
def test_tensor_cores(tmp_path, kernel, dtype, duration, expected):
    trace = GpuTrace()
    trace.call("mm", SQUARE, SQUARE, kernel=kernel, dtype=dtype, duration=duration)
    trace.call("relu", SQUARE, kernel="flash_884")
    trace.kernel("nobody's", 5)
    assert pick(table(trace.save(tmp_path)), "TC Op") == [(expected, "mm"), ("-", "relu"), ("na", "na")]


def three_bounds(**options):
    trace = GpuTrace(**options)
    trace.call("mm", SQUARE, SQUARE, kernel="nvjet", duration=200)
    trace.call("relu", SQUARE, duration=100, gap=30)
    trace.kernel("Memcpy DtoD", 7, category="gpu_memcpy")
    trace.call("relu", (8,), duration=2, gap=5)
    return trace


def test_the_roofline(tmp_path):
    assert pick(table(three_bounds().save(tmp_path)), "TFLOP/s GB/s Intensity Bound Efficiency") == [
        ("687", "503", "1365", "compute", f"{2 * 4096**3 / 989e12 / 200e-6:.1%}"),
        ("0.1678", "671", "0.2500", "memory", f"{4 * 4096**2 / 3.35e12 / 100e-6:.1%}"),
        ("0.0000", "0.0160", "0.2500", "launch", "0.0%"),
    ]


def test_the_peaks_of_amds_matrix_cores(tmp_path):
    trace = GpuTrace("AMD Instinct MI300X VF")
    for kernel in ("Cijk_Ailk_Bljk_S_B_MT256x256x32_MI16x16x1", "Cijk_Ailk_Bljk_S_MX_B_MT256x256x32_MI16x16x1"):
        trace.call("mm", SQUARE, SQUARE, kernel=kernel, dtype=FLOAT, duration=1000)
    trace.call("_scaled_mm", SQUARE, SQUARE, (), (), None, None, 15, False, dtype="c10::Float8_e4m3fnuz", duration=1000)
    rows = table(trace.save(tmp_path))
    assert pick(rows, "TC Efficiency") == [("1", f"{2 * 4096**3 / peak / 1e9:.1%}") for peak in (163.4, 653.7, 2615)]
    assert pick(rows[2:], "Params Bytes") == [("M=4096,N=4096,K=4096,fp8,", str((1 + 1 + 2) * 4096**2))]


def test_an_unknown_cost_is_not_shown_as_zero(tmp_path):
    trace = GpuTrace()
    trace.call("cumsum", (8,), duration=300)
    trace.call("clone", (8,), duration=200)
    trace.call("relu", (8,), duration=100)
    trace.call("relu", duration=100)
    file = trace.save(tmp_path)
    assert sorted(pick(table(file, "--summary"), "Op FLOPs Bytes Unknown")) == [
        ("clone", "0", "32", "0.0%"),
        ("cumsum", "unknown", "unknown", "100.0%"),
        ("relu", "8", "32", "50.0%"),
    ]
    assert "The cost is unknown for 2 kernels (0.400 ms, 57.1% of the time)" in output(file, "--summary")


def test_peaks_come_from_flags_where_the_card_is_unknown(tmp_path, capsys):
    file = three_bounds(card="Some Card").save(tmp_path)
    assert table(file, "-c", "eff")[1] == {"Efficiency": "-"}
    assert "no roofline for 'Some Card'" in capsys.readouterr().err
    assert table(file, "-c", "eff", "--peak-tflops", 100, "--peak-gbs", 1000)[1] == {"Efficiency": "67.1%"}
    assert table(file, "-c", "eff", "--card", "H200")[1] == {"Efficiency": "14.0%"}


def test_cards_by_the_drivers_names():
    names = {"NVIDIA A100-SXM4-40GB": "A100-40GB", "NVIDIA A10": "A10", "NVIDIA L40S": "L40S", "Tesla T4": "T4"}
    names |= {"NVIDIA H800": "H800-SXM", "NVIDIA H800 PCIe": "H800-PCIe", "NVIDIA H20": "H20", "NVIDIA H200": "H200"}
    names |= {"NVIDIA A800-SXM4-80GB": "A800-80GB", "NVIDIA A800 80GB PCIe": "A800-80GB-PCIe"}
    names |= {"NVIDIA A100-PG509-200": "A100-40GB", "Tesla V100-DGXS-32GB": "V100-SXM"}
    names |= {f"AMD Instinct MI300X{form}": "MI300X" for form in ("", " VF", " OAM")}
    assert {name: card_named(name) for name in names} == {name: CARDS[card] for name, card in names.items()}
    others = ["NVIDIA H100 80GB HBM3 MIG 1g.10gb", "NVIDIA GH200", "NVIDIA L40", "NVIDIA GeForce RTX 4090 Laptop GPU"]
    assert list(map(card_named, others)) == [None] * 4


def test_the_summary_is_ranked_by_time_above_the_roofline(tmp_path):
    file = three_bounds().save(tmp_path)
    assert pick(table(file, "--summary", "op"), "Op Count Sil(ns) Share Above(ns) Idle(ns)") == [
        ("relu", "2", "102000", "33.8%", str(102000 - round(4 * (4096**2 + 8) / 3350)), "5000"),
        ("mm", "1", "200000", "66.2%", str(200000 - round(2 * 4096**3 / 989000)), "30000"),
    ]
    assert "GPU idle: 0.035 ms (10.2%). Copies and fills: 0.007 ms." in output(file, "--summary", "kernel")


def test_overlapping_streams_and_pauses_of_the_profiler_are_not_idle_time(tmp_path):
    trace = GpuTrace()
    for duration, gap in ((100, 0), (10, -90), (10, 60), (10, 5000)):
        trace.kernel("k", duration, gap)
    trace.events.append({"ph": "X", "cat": "Trace", "name": "PyTorch Profiler (0)", "ts": 10**6 + 2000, "dur": 1})
    assert pick(table(trace.save(tmp_path), "--summary", "layer"), "Sil(ns) Idle(ns)") == [("130000", "0")]


def test_a_collective_has_bytes_but_no_roofline(tmp_path):
    trace, message = GpuTrace(), {"In msg nelems": 1000, "Out msg nelems": 8000, "dtype": "BFloat16"}
    with trace.op("c10d::_allgather_base_"), trace.span("cpu_op", "record_param_comms", message):
        trace.kernel("ncclDevKernel_AllGather_RING_LL(ncclDevKernelArgsStorage<4096ul>)", 50)
    expected = [("c10d", "_allgather_base_", "T=[(8000,)],bf16,", "16000", "-")]
    assert pick(table(trace.save(tmp_path)), "Module Op Params Bytes Efficiency") == expected
