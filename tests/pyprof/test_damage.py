"""A damaged event costs at most itself and a note."""

import json

import pytest

from apex.pyprof._read import files, json_stream
from support.pyprof import GpuTrace, output, pick, table

EPOCH = 1_700_000_000_000_000


def events():
    trace = GpuTrace()
    trace.host, trace.gpu = EPOCH, EPOCH + 100
    with trace.span("user_annotation", "layer:a"):
        for _ in range(3):
            trace.call("mm", (64, 32), (32, 16), gap=10)
    return list(map(json.dumps, trace.events))


def saved(folder, lines, metadata=""):
    (folder / "trace.json").write_text(
        f'{{"schemaVersion": 1,{metadata} "traceEvents": [\n' + ",\n".join(lines) + "\n]}"
    )
    return folder / "trace.json"


def everything(file):
    return table(file), output(file, "--summary")


def event(category="kernel", ts=EPOCH + 150, dur=5, rest=""):
    return f'{{"ph": "X", "cat": "{category}", "name": "k", "pid": 1, "tid": 1, "ts": {ts}, "dur": {dur}{rest}}}'


@pytest.mark.parametrize(
    "value", ["inf", "-inf", "-nan", "N/A", "", "default pg", '"C:\\Users\\me"', '1, , "y": 2', "1,"]
)
@pytest.mark.parametrize("index", [0, 2, 4, 9])
def test_an_event_with_a_bad_value_still_counts(tmp_path, capsys, value, index):
    lines = events()
    expected = everything(saved(tmp_path, lines))
    lines[index] = f'{lines[index][:-1]}, "x": {value}}}'
    assert everything(saved(tmp_path, lines)) == expected
    assert f"mended 1 place in the trace's JSON, and ignored any value that could not be read: line {index + 2} " in (
        capsys.readouterr().err
    )


LOST = [
    *(event(kind, ts=0, dur=dur) for kind in ("kernel", "gpu_memcpy", "cpu_op") for dur in (0, 5, 2 * EPOCH)),
    *(event(kind, dur=dur) for kind in ("kernel", "cpu_op") for dur in ("", "inf", "NaN", -EPOCH, 2**64 // 1000)),
    *(event(ts=ts) for ts in ("", "null", '"x"', 2**64 // 1000, 12345, -1, "9" * 5000)),
    event("cuda_runtime", ts=0, rest=', "args": {"correlation": 99}'),
    event(rest=', "args": {"a": "b"c", "d": [1 2]}'),
    event(rest=', "args": 3'),
    event()[:-1],
    event()[:-9],
    "7",
]


@pytest.mark.parametrize("line", LOST, ids=range(len(LOST)))
@pytest.mark.parametrize("index", [0, 4, 9])
def test_an_event_past_mending_changes_no_total(tmp_path, capsys, monkeypatch, line, index):
    monkeypatch.setattr(files, "CHUNK", 97)
    monkeypatch.setattr(json_stream, "_LOOK_AHEAD", 32)
    lines = events()
    expected = everything(saved(tmp_path, lines))
    assert "left out" not in capsys.readouterr().err
    assert everything(saved(tmp_path, [*lines[:index], line, *lines[index:]])) == expected
    assert "left out 1 damaged event" in capsys.readouterr().err


def test_the_last_event_and_the_metadata_may_be_damaged(tmp_path):
    expected = everything(saved(tmp_path, events()))
    for metadata in ('"info": {"backend": , "rank": 0},', '"note": "a "b" c",', '"deviceProperties": 3,'):
        assert everything(saved(tmp_path, [*events(), event(rest=" 1")], metadata)) == expected


@pytest.mark.parametrize("spell", [float, str])
def test_times_since_1970_may_be_floats_or_text(tmp_path, spell):
    respelled = [json.dumps({**found, "ts": spell(found["ts"] + 1)}) for found in map(json.loads, events())]
    assert everything(saved(tmp_path, respelled)) == everything(saved(tmp_path, events()))


def test_commas_between_events_may_be_missing_or_too_many(tmp_path):
    expected = everything(file := saved(tmp_path, events()))
    text = file.read_text()
    for old, new in (("},\n", "}\n"), ("},\n", "},,\n"), ("\n]}", ",\n],}")):
        file.write_text(text.replace(old, new))
        assert everything(file) == expected


def test_a_time_of_zero_is_sound_in_a_shifted_trace_unless_it_precedes_the_launch(tmp_path):
    trace = GpuTrace()
    for _ in range(2):
        trace.call("relu", (8,))
    trace.events[-1]["ts"] = 0
    assert pick(table(trace.save(tmp_path)), "Op Sil(ns)") == [("relu", "100000")]


def test_any_character_lost_from_a_kernel_leaves_the_others(tmp_path):
    whole = events()[6]
    for at in range(len(whole)):
        lines = events()
        lines[6] = whole[:at] + whole[at + 1 :]
        rows = pick(table(saved(tmp_path, lines), "-c", "op,flops,sil"), "Op FLOPs Sil(ns)")
        assert rows.count(("mm", "65536", "100000")) >= 2, lines[6]
