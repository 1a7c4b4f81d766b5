"""Files as people save them, files that are damaged or foreign, and the limits."""

import ast
import gzip
import io
import json
import sys
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from apex.pyprof._literals import read_literal
from apex.pyprof._read import BadInput, events, files, json_stream, load, spans
from support import ROOT
from support.pyprof import ALL_COLUMNS, GpuTrace, output, parsed, table

OLD = ROOT / "tests" / "data" / "nvprof-1.dict"


@pytest.fixture
def trace(tmp_path):
    trace = GpuTrace()
    with trace.span("user_annotation", "layer:é"):
        trace.call("linear mm", (64, 16), (16, 32), kernel="void at::native::gemm<int>(int)")
    trace.call("relu", (64, 32), gap=3)
    return trace.save(tmp_path)


SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode("utf-8-sig")),
    "blank lines": lambda text: ("\n \n" + text.replace("\n", " \n\n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("how", SAVED)
def test_saved_forms_read_like_the_clean_file(trace, tmp_path, how, monkeypatch):
    monkeypatch.setattr(files, "CHUNK", 97)  # so that everything straddles a chunk somewhere
    monkeypatch.setattr(json_stream, "_LOOK_AHEAD", 32)
    for text, expected in (
        (trace.read_text(), table(trace)),
        (parsed(trace), table(trace)),
        (OLD.read_text(), table(OLD)),
    ):
        (tmp_path / "saved").write_bytes(SAVED[how](text))
        assert table(tmp_path / "saved") == expected


def test_a_trace_that_went_through_floats(trace, tmp_path):
    (tmp_path / "saved").write_text(json.dumps(json.loads(trace.read_text(), parse_int=float)))
    assert table(tmp_path / "saved") == table(trace)


def test_standard_input_and_joined_files(trace, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(parsed(trace).encode("utf-8-sig") * 2)))
    lines = output("-c", ALL_COLUMNS.removeprefix("idx,")).splitlines()
    assert lines[1:] == output(trace, "-c", ALL_COLUMNS.removeprefix("idx,")).splitlines()[1:] * 2


def test_an_old_file():
    headers = ("Direction", "Layer", "Op", "Params", "TC", "FLOPs", "Bytes")
    convolution = "N=8,C=16,H=10,W=10,K=32,P=5,Q=5,R=3,S=3,ph=1,pw=1,U=2,V=2,dh=1,dw=1,g=1,fp16,"
    assert [" ".join(row[header] for header in headers) for row in table(OLD)] == [
        f"fprop stem conv2d {convolution} - 0 0",
        f"fprop stem conv2d {convolution} 1 1843200 47616",
        "fprop head:fc linear M=64,N=32,K=16,fp16, 1 65536 7168",
        "fprop head:fc bias M=64,N=32,fp16, - 2048 8192",
        "fprop head relu T=(32,64),fp16, - 2048 8192",
        "fprop - __add__ T=[(32,64),(64,)],bf16, - 2048 8320",
        "fprop - float T=(32,64),fp16,fp32, - 0 12288",
        "fprop - forward gemm=layer,M=96,N=4,K=16,fp32, 0 12288 7936",
        "fprop - forward gemm=recur,M=96,N=4,K=24,fp32, 0 18432 11136",
        "fprop - sort T=[(32,64)],fp32, na 0 0",
        "bprop head relu T=(32,64),fp16, - 2048 12288",
        "bprop head:fc linear M=16,N=32,K=64,fp16, 1 65536 7168",
        "bprop head:fc linear M=16,N=64,K=32,fp16, 0 65536 7168",
        "bprop head:fc bias M=64,N=32,fp16, - 2048 8192",
        f"bprop stem conv2d {convolution} 1 1843200 47616",
        f"bprop stem conv2d {convolution} 1 1843200 47616",
        "bprop - na na=na, na 0 0",
        "fprop - adam T=(1000,),fp32,fp16, - 0 28000",
    ]


KERNEL = "{'kShortName': 'k', 'kDuration': 1, %s}"
EVENT = '{"traceEvents": [{"ph": "X", "cat": "kernel", "name": "k", "ts": 1, %s}]}'
BAD = {
    "is empty": b"",
    "neither a torch.profiler trace": b"\x89PNG\r\n\x1a\n\0\0",
    "database": b"SQLite format 3\0" + bytes(100),
    "no list of traceEvents": b'{"name": "package"}',
    "event 1 is not": b"[1, 2]",
    "not from torch.profiler": b'{"traceEvents": [{"ph": "X", "cat": "v8", "name": "GC"}]}',
    "it has no 'dur'": (EVENT % '"args": {}').encode(),
    "wrong type": (EVENT % '"dur": NaN').encode(),
    "line 2 is not valid JSON": b'{"traceEvents": [\n{"ph": oops, "cat": "kernel"}]}',
    "line 1 is not valid JSON": b'{"traceEvents": [{},]}',
    "more text follows": b'{"traceEvents": []} {}',
    "JSON is nested too deeply": b'{"traceEvents": [' + b"[" * 10**5,
    "gzip stream ends early": gzip.compress(b'{"traceEvents": []}')[:-9],
    "gzip stream is damaged": b"\x1f\x8b" + bytes(30),
    "line 2 is truncated": (KERNEL % "" + "\n{'kShortName': 'k").encode(),
    "not a kernel's dict": b"{'name': 1}",
    "grid that is not a list of int": (KERNEL % "'grid': 'x'").encode(),
    "negative duration": b"{'kShortName': 'k', 'kDuration': -1}",
    "line 1 is nested too deeply": (KERNEL % ("'x': " + "[" * 1000 + "]" * 1000)).encode(),
    "values is longer than the limit": b'{"x": "' + b"a" * 6 * 2**20,
    "lines is longer than the limit": b"{'x': '" + b"a" * 6 * 2**20,
    "more events or lines than it has bytes": gzip.compress(b"[" + b"{}," * 2**20),
    "expands to more events or lines": gzip.compress((KERNEL % "" + "\n" * 2**20).encode()),
    "expands more than": gzip.compress(b"[" + b" " * 2**25),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_gets_one_line_that_names_the_cause(tmp_path, cause):
    (tmp_path / "file").write_bytes(BAD[cause])
    for command in (output, parsed):
        with pytest.raises(SystemExit, match=f"^error: cannot read '.*file': [^\n]*{cause}[^\n]*$"):
            command(tmp_path / "file")


def test_missing_files_and_folders(tmp_path):
    for path, cause in ((tmp_path / "missing", "No such file"), (tmp_path, "Is a directory")):
        with pytest.raises(SystemExit, match=cause):
            output(path)


def test_a_trace_cut_anywhere_is_called_truncated(trace, tmp_path):
    text = trace.read_text()
    for length in range(1, len(text), 7):
        (tmp_path / "cut").write_text(text[:length])
        with pytest.raises(BadInput, match="truncated"):
            load(str(tmp_path / "cut"))


def test_limits_of_size_and_depth(tmp_path, trace, monkeypatch):
    with (tmp_path / "huge").open("wb") as stream:
        stream.truncate(files.MOST_BYTES + 1)  # sparse
    with pytest.raises(BadInput, match="larger than the limit of 8 GiB"):
        load(str(tmp_path / "huge"))
    for depth in (spans.MOST_OPERATOR_DEPTH, spans.MOST_OPERATOR_DEPTH + 1):
        nested = [{"ph": "X", "cat": "cpu_op", "name": "f", "ts": n, "dur": 2 * (depth - n)} for n in range(depth)]
        (tmp_path / str(depth)).write_text(json.dumps(nested))
    assert (
        sum(row.duration for row in load(str(tmp_path / str(spans.MOST_OPERATOR_DEPTH))))
        == 2000 * spans.MOST_OPERATOR_DEPTH
    )
    with pytest.raises(BadInput, match="nested deeper than the limit"):
        load(str(tmp_path / str(spans.MOST_OPERATOR_DEPTH + 1)))
    crowd = [{**nested[0], "ts": 256 + n / 100, "dur": 0.005} for n in range(99)] * 20
    (tmp_path / "crowd").write_text(json.dumps(nested[:200] + crowd))
    with pytest.raises(BadInput, match="on average"):
        load(str(tmp_path / "crowd"))
    monkeypatch.setattr(events, "MOST_EVENTS", 3)
    with pytest.raises(BadInput, match="limit of 3 events"):
        load(str(trace))


@pytest.mark.parametrize("item", ["0", "[]", "(1,)", "''"])
def test_a_long_line_takes_memory_in_proportion(tmp_path, item):
    size = (tmp_path / "long").write_text(KERNEL % f"'x': [{f'{item},' * 50_000}]")
    tracemalloc.start()
    try:
        assert len(load(str(tmp_path / "long"))) == 1
        assert tracemalloc.get_traced_memory()[1] < 2 * files.CHUNK + 60 * size
    finally:
        tracemalloc.stop()


TEXTS = st.text() | st.text("'\"\\(),]uTrueNone\0é")
LITERALS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(TEXTS, inner),
    max_leaves=12,
)


@given(st.lists(LITERALS, min_size=5), st.sampled_from([repr, ascii]))
def test_literals_are_read_as_python_wrote_them(value, write):
    assert repr(read_literal(write(value))) == repr(value)


def test_input_is_never_run(tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    (tmp_path / "in a marker").write_text(KERNEL % f"'marker': [{code!r}]")
    assert table(tmp_path / "in a marker")[0]["Params"] == "na=na,"
    (tmp_path / "in a line").write_text(KERNEL % f"'x': {code}")
    with pytest.raises(SystemExit, match="not a dict of plain values"):
        output(tmp_path / "in a line")
    assert not (tmp_path / "ran").exists()


ODD_VALUES = [None, True, -1, 0, 10**40, 1.5, "", "x", [], [[]], [-3], ["x"], [[2, "x"]], {}, {"T": None}]


@given(st.randoms(use_true_random=False))
def test_a_wrong_value_anywhere_is_refused_or_survived(trace, tmp_path, random):
    for _ in range(10):
        content = json.loads(trace.read_text())
        event = random.choice(content["traceEvents"])
        lines = list(map(ast.literal_eval, random.choice([parsed(trace), OLD.read_text()]).splitlines()))
        for owner in (random.choice([content, event, event["args"] or event]), random.choice(lines)):
            owner[random.choice(sorted(owner))] = random.choice(ODD_VALUES)
        for text in (json.dumps(content), "\n".join(map(repr, lines))):
            (tmp_path / "odd").write_text(text)
            try:
                result = output(tmp_path / "odd", "-c", ALL_COLUMNS, "--advise")
            except SystemExit as refusal:
                result = refusal.code
            assert result.startswith(("Idx ", "error: cannot read"))
