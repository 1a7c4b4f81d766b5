"""The output and exit statuses of `parse` and `prof`."""

import ast
import csv
import io
import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import ROOT, run_python
from support.pyprof import ALL_COLUMNS, GpuTrace, output, parsed, table


def linear(folder, label="fc", kernel="void at::native::sgemm<(int)3>(float*)", repeats=1):
    trace = GpuTrace()
    with trace.span("python_function", "code/net.py(12): step"), trace.span("python_function", "torch/nn/x.py(3): f"):
        for _ in range(repeats):
            with trace.span("user_annotation", f"layer:{label}"), trace.op("aten::linear", (32, 16), (64, 16), None):
                trace.call("mm", (32, 16), (16, 64), kernel=kernel, duration=1.234, seq=5)
    return trace.save(folder)


def test_parse_writes_the_keys_that_scripts_read(tmp_path):
    line = ast.literal_eval(parsed(linear(tmp_path)))
    expected = {
        **{"kLongName": "void at::native::sgemm<(int)3>(float*)", "kShortName": "sgemm", "kDuration": 1234},
        **{"device": 0, "stream": 7, "tid": 1, "grid": (4, 2, 1), "block": (128, 1, 1), "dir": "fprop"},
        **{"mod": ["torch.nn.functional"], "op": ["linear"], "seqId": [5], "altSeqId": [], "subSeqId": 0},
        **{"layer": ["fc"], "trace": ["code/net.py:12"], "reprMarkers": [], "seqMarker": []},
    }
    assert {key: line[key] for key in expected} == expected
    (marker,) = map(ast.literal_eval, line["marker"])
    assert (marker["mod"], marker["op"]) == ("torch.nn.functional", "linear")
    assert marker["args"][1:] == [
        {"name": "", "type": "tensor", "shape": (64, 16), "dtype": "float16"},
        {"name": "", "type": "NoneType", "value": None},
    ]


def test_no_kernels_is_a_note(tmp_path, capsys):
    assert parsed(GpuTrace().save(tmp_path)) == ""
    assert "no kernels" in capsys.readouterr().err
    (tmp_path / "empty.dict").touch()
    assert output(tmp_path / "empty.dict", "-c", "idx,sil") == "Idx Sil(ns)\n"
    assert "No advice" in output(tmp_path / "empty.dict", "--summary", "op", "--advise")


def test_the_three_layouts(tmp_path):
    file = linear(tmp_path)
    assert output(file).splitlines() == [
        "Idx Direction Sub Module Op Kernel Params Sil(ns)",
        "1 fprop 0 torch.nn.functional linear sgemm M=64,N=32,K=16,fp16, 1234",
    ]
    assert output(file, "--csv", "-c", "altseq,grid,flops") == '"AltSeqId","Grid","FLOPs"\n"-","4,2,1","65536"\n'
    assert output(file, "-w", 70, "-c", "dir,trace,kernel,params,mod").splitlines() == [
        "Direc Trace                     Kernel     Params     Module",
        "fprop net.py:12                 sgemm      M=64,N=32, torch.nn.functi",
    ]


def test_spaces_may_surround_the_names_of_columns(tmp_path):
    assert (
        output(linear(tmp_path), "-c", " op, roofline").splitlines()[0] == "Op TFLOP/s GB/s Intensity Bound Efficiency"
    )


def test_a_bare_summary_is_by_op(tmp_path):
    file = linear(tmp_path)
    assert output(file, "--summary") == output("--summary", file) == output(file, "--summary", "op")


def test_a_number_that_does_not_fit_is_not_cut_into_another(tmp_path):
    trace = GpuTrace()
    trace.call("mm", (10**4, 10**4), (10**4, 10**4))
    assert output(trace.save(tmp_path), "-w", 20, "-c", "flops").split() == ["FLOPs", "2.000000e+12"]


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("-c idx,nothing", 2),
        ("--csv -w 100", 2),
        ("--summary nothing", 2),
        ("--peak-gbs 0", 2),
        ("-w 30", "at least 70"),
    ],
)
def test_bad_options(tmp_path, arguments, status):
    with pytest.raises(SystemExit) as raised:
        output(linear(tmp_path), *arguments.split())
    assert raised.value.code == status or status in raised.value.code  # a message gives status 1


@given(
    st.text(min_size=1)
    | st.sampled_from(
        ['=HYPERLINK("x")', "+1+1", "-2+3", "@SUM(A1)", "\t=1", "a\nb", "\x1b[2J", "a, 'kLongName': ", " =1"]
    )
)
def test_a_name_stays_one_field_of_text(tmp_path, name):
    file = linear(tmp_path, label=name, kernel=name)
    header, line = output(file, "-c", ALL_COLUMNS).splitlines()
    assert len(line.split()) == len(header.split()) and line.isprintable()
    ((_, _), cells) = csv.reader(io.StringIO(output(file, "--csv", "-c", "layer,kernel")))
    for cell in cells:
        assert not cell.lstrip().startswith(("=", "+", "@", "-")) or not cell.strip("-.0123456789%")
    assert cells[0].removeprefix("'") == name.removeprefix("'") or not name.isprintable()
    (tmp_path / "net.dict").write_text(parsed(file), "ascii")
    assert table(tmp_path / "net.dict") == table(file)


def test_the_commands_in_a_pipe_that_closes(tmp_path):
    python, file = f"{sys.executable} -m apex.pyprof", linear(tmp_path, repeats=2000)
    pipe = f"set -o pipefail; {python}.parse {file} | {python}.prof | head -1"
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    done = subprocess.run(["bash", "-c", pipe], capture_output=True, text=True, env=environment)
    assert (done.returncode, done.stdout[:4], done.stderr) == (0, "Idx ", "note: writing 2,000 rows.\n")


def test_pyprof_is_loaded_at_first_use_and_without_the_reports_libraries():
    loaded = "[name for name in ('apex.pyprof', 'matplotlib', 'triton') if name in sys.modules]"
    done = run_python("-c", f"import sys, apex; print({loaded}); apex.pyprof.nvtx.init; print({loaded})")
    assert done.stdout.splitlines() == ["[]", "['apex.pyprof']"], done.stderr
