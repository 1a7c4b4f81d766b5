"""A real trace: the stored one from an H100, and a fresh one of the same work where there is a GPU."""

import gzip
import json

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from support import ROOT
from support import pyprof_workload as work
from support.pyprof import H100_TRACE, output, parsed, table

ROWS = work.BATCH * work.LENGTH


@pytest.fixture(scope="module", params=["stored", pytest.param("fresh", marks=pytest.mark.gpu)])
def file(request, tmp_path_factory):
    if request.param == "stored":
        return H100_TRACE
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    work.record(fresh := tmp_path_factory.mktemp("gpu") / "trace.json.gz")
    return fresh


@pytest.fixture(scope="module")
def rows(file):
    return table(file)


def total(rows, header, **wanted):
    return sum(int(row[header].replace("unknown", "0")) for row in rows if wanted.items() <= row.items())


def test_row_times_add_up_to_the_kernels(file, rows):
    events = json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]
    kernels = [round(event["dur"] * 1000) for event in events if event.get("cat") == "kernel"]
    assert (len(rows), total(rows, "Sil(ns)")) == (len(kernels), sum(kernels))
    for grouping in ("op", "layer", "kernel"):
        groups = table(file, "--summary", grouping)
        assert [total(groups, h) for h in ("Sil(ns)", "FLOPs", "Bytes")] == [
            total(rows, h) for h in ("Sil(ns)", "FLOPs", "Bytes")
        ]
        assert total(groups, "Bprop(ns)") == total(rows, "Sil(ns)", Direction="bprop")


def test_flops_agree_with_the_flop_counter(rows):
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        net = work.Net()
        x = net.mlp(net.stem(torch.empty(work.BATCH, 64, 32, 32)).flatten(2).mT)
        net.head(x).sum().backward()
    counts = counter.get_flop_counts()
    for layer in ("stem", "mlp:0", "mlp:2", "head"):
        ours = [row for row in rows if row["Layer"] == f"Net:{layer}" and row["TC"] in "01"]
        assert total(ours, "FLOPs") == (2 if layer == "stem" else 3) * total(ours, "FLOPs", Direction="fprop") > 0
    layers = [row for row in rows if row["Layer"].startswith("Net:") and row["TC"] in "01"]
    assert total(layers, "FLOPs") == sum(counts["Global"].values())
    shape = (work.BATCH, work.HEADS, work.LENGTH, work.WIDTH // work.HEADS)
    unmasked = sdpa_flop_count(shape, shape, shape)
    assert total(rows, "FLOPs", Op="scaled_dot_product_attention", TC="1") == 3.5 * unmasked / 2
    assert total(rows, "FLOPs", Op="matmul", TC="1") == 3 * unmasked


def test_our_kernels_are_named_and_costed(rows):
    ours = {(row["Op"], row["Direction"]): row for row in rows if row["Module"] == "apex"}
    assert {(op, d) for op in ("row_norm", "scaled_softmax", "cross_entropy") for d in ("fprop", "bprop")} < set(ours)
    assert all(int(row["Bytes"]) > 0 for row in ours.values())
    assert ours["row_norm", "bprop"]["Layer"] == "Net:norm"
    assert int(ours["row_norm", "fprop"]["Bytes"]) == 2 * (2 * ROWS + 2) * work.WIDTH + 8 * ROWS
    with torch.device("meta"):
        weights = sum(p.numel() for p in work.Net().parameters())
    assert int(ours["scale", "fprop"]["Bytes"]) == (2 + 4) * weights  # amp's unscaling into float32
    assert int(ours["adam", "fprop"]["Bytes"]) == (7 * 4 + 2) * weights  # with the float16 copy


def test_a_list_too_long_for_the_trace_has_its_size(rows):
    weights = 30 * 100_000 + (1000 + 2 + work.CLASSES) * work.WIDTH + work.CLASSES
    assert total(rows, "Bytes", Op="_foreach_addcdiv_") == 4 * 4 * weights


def test_a_graphs_kernels_are_rows_without_a_cost(file, rows):
    assert (rows[-1]["Kernel"], rows[-1]["Op"], rows[-1]["Bytes"]) == ("_row_norm_forward", "na", "0")
    assert "CUDA graph's have none" in output(file, "--summary", "op")


def test_tensor_cores(rows):
    products = [row for row in rows if row["Op"] == "linear" and int(row["FLOPs"])]
    assert {(row["Params"][-5:], row["TC"]) for row in products} == {("fp16,", "1"), ("fp32,", "0")}


def test_the_parsed_file_reads_like_the_trace(file, rows, tmp_path):
    (tmp_path / "net.dict").write_text(parsed(file))
    assert table(tmp_path / "net.dict") == rows
    assert output(tmp_path / "net.dict", "--summary", "op", "--advise") == output(file, "--summary", "op", "--advise")


def test_a_stored_dict_file_is_still_read():
    assert table(ROOT / "tests" / "data" / "h100-rows-1.dict.gz") == table(H100_TRACE)


def test_the_stored_trace_is_within_its_roofline_and_gets_its_advice():
    products = [row for row in table(H100_TRACE) if row["TC"] in "01" and int(row["FLOPs"])]
    assert len(products) > 20 and all(10 < float(row["Efficiency"][:-1]) < 100 for row in products)
    advice = output(H100_TRACE, "--advise")
    assert all(word in advice for word in ("TF32", "FusedAdam", "xentropy", "clip_grad", "channels_last"))
    assert "FusedLayerNorm" not in advice  # which would run the same operator on these 8192 x 512
