import codecs
import importlib.util
import itertools
import sys

import pytest
import torch

from support import ROOT, run_python
from support.optimizers import are_equal

TEXT = "def naïve(x):\n    return x + 1\n" * 40


@pytest.fixture
def example(monkeypatch, tmp_path):
    spec = importlib.util.spec_from_file_location("train_gpt", ROOT / "examples" / "train_gpt.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.RECIPES["cpu"] = module.Recipe(layers=1, width=16, context=8, batch=4, steps=40, lr=2e-2)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["train_gpt.py", "--device", "cpu", *arguments])
        module.run(module.parse_arguments())
        return torch.load("gpt.pt", weights_only=True)

    module.main = run
    return module


def test_mixed_precision_and_fused_layers_learn_what_float32_does(example, capsys):
    losses = []
    for fused, level in itertools.product(([], ["--fused"]), ("O0", "O1", "O2")):
        example.main("--data", "text", "--opt-level", level, *fused)
        output = capsys.readouterr().out
        assert f"{level} on cpu, path: PyTorch operators" in output
        losses.append(float(output.partition("validation loss ")[2].partition(",")[0]))
    assert losses[0] < 3  # from 5.5
    assert losses == pytest.approx([losses[0]] * 6, rel=0.02)


def test_a_resumed_run_equals_an_uninterrupted_one(example, tmp_path):
    whole = example.main("--data", "text", "--steps", "6")
    assert example.main("--data", "text", "--steps", "6", "--stop-after", "2")["step"] == 2
    assert are_equal(example.main("--resume")["model"].values(), whole["model"].values())
    assert sorted(file.name for file in tmp_path.iterdir()) == ["gpt.pt", "text"]


def test_the_first_checkpoint_format_resumes(example):
    assert example.main("--data", "text", "--resume", str(ROOT / "tests" / "data" / "train_gpt-1.pt"))["step"] == 4


def test_a_failed_write_leaves_the_old_checkpoint(example, monkeypatch, tmp_path):
    def fail(checkpoint, stream):
        stream.write(b"half")
        raise OSError(28, "No space left on device")

    example.main("--data", "text", "--steps", "2")
    monkeypatch.setattr(torch, "save", fail)
    with pytest.raises(example.UserError, match="No space left"):
        example.main("--resume", "--steps", "4")
    assert torch.load("gpt.pt", weights_only=True)["step"] == 2
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        TEXT.encode("utf-32"),
        TEXT.replace("\n", "\r").encode(),
        TEXT.encode("cp1252"),
    ],
    ids=range(6),
)
def test_text_reads_the_same_however_it_was_saved(example, data, tmp_path):
    (tmp_path / "text").write_bytes(data)
    assert example.read_text(tmp_path / "text") == TEXT.encode()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "brown +÷ a×nd b÷rown b½rown in fox\n" * 20,
        '<meta charset="windows-1252">\ncafé\n',
        "A ação não é fácil, você vê as lições do coração.\n" * 20,
        "plain\n" * 5000 + "£5\n",
        "÷",
    ],
    ids=["symbols", "names an encoding", "portuguese", "one late symbol", "one character"],
)
def test_what_the_text_says_does_not_change_how_it_is_read(example, text, encoding, tmp_path, capsys):
    (tmp_path / "text").write_bytes(text.encode(encoding))
    assert example.read_text(tmp_path / "text") == text.encode()
    assert ("read as Windows-1252" in capsys.readouterr().err) == (encoding == "cp1252")


def test_the_built_in_text_does_without_charset_normalizer():
    program = "import sys; sys.modules['charset_normalizer'] = None; import train_gpt; assert train_gpt.read_text(None)"
    done = run_python("-c", program, cwd=ROOT / "examples")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        (None, ["--data", "file"], "cannot read file: No such file"),
        (None, ["--data", "."], "cannot read .: Is a directory"),
        (b"", ["--data", "file"], "file is empty"),
        (codecs.BOM_UTF8, ["--data", "file"], "file is empty"),
        ("吾輩は猫である。".encode("shift_jis"), ["--data", "file"], "file is not text in UTF-8"),
        (b"short", ["--data", "file"], "too short: it has 5 bytes"),
        (b"junk", ["--resume", "file"], "not a checkpoint"),
        (None, ["--resume"], "cannot read gpt.pt"),
        (None, ["--checkpoint", "missing/file"], "cannot write missing/file"),
    ],
)
def test_bad_files_get_one_line(example, content, arguments, message, tmp_path):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    with pytest.raises(example.UserError, match=message) as error:
        example.main(*arguments)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("name", ["adamw-8bit", "muon"])
def test_other_optimizers_learn_and_resume(example, capsys, name):
    whole = example.main("--data", "text", "--optimizer", name)
    assert float(capsys.readouterr().out.partition("validation loss ")[2].partition(",")[0]) < 3  # from 5.5
    example.main("--data", "text", "--optimizer", name, "--stop-after", "37")
    with pytest.raises(example.UserError, match="cannot continue"):
        example.main("--resume", "--optimizer", "adamw" if name == "muon" else "muon")
    assert are_equal(example.main("--resume")["model"].values(), whole["model"].values())
    with pytest.raises(example.UserError, match="--sharded has only adamw"):
        example.main("--data", "text", "--sharded", "--optimizer", name)
