import os
import runpy
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from support import ROOT, assert_close
from support.ranks import is_on_nccl, sharing_a_gpu

EXAMPLE = ROOT / "examples" / "train_gpt.py"
TINY = """
import os, runpy, sys
example = runpy.run_path(sys.argv.pop(1))
recipe = example["Recipe"](layers=1, width=16, context=8, batch=4, steps=10, lr=2e-2)
example["RECIPES"].update(cpu=recipe, cuda=recipe)
open(f"pid{os.environ.get('RANK')}", "w").write(str(os.getpid()))
example["run"](example["parse_arguments"]())
"""


def command_line():
    return ["tiny.py", str(EXAMPLE), "--device", "cuda" if is_on_nccl() else "cpu", "--data", "text"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text").write_text("def naive(x):\n    return x + 1\n" * 40)
    Path("tiny.py").write_text(TINY)


def in_this_process(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [*command_line(), *arguments])
    runpy.run_path("tiny.py")
    return torch.load("gpt.pt", weights_only=True)


@pytest.fixture
def torchrun():
    """Starts one torchrun for each node, on loopback, with one process each."""
    started = []

    def start(nodes, *arguments):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        paths = os.pathsep.join(str(ROOT / folder) for folder in ("src", "shims"))
        environment = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        for node in range(nodes):
            options = [f"--nnodes={nodes}", f"--node-rank={node}", "--master-addr=127.0.0.1", f"--master-port={port}"]
            command = [sys.executable, "-m", "torch.distributed.run", *options, *command_line(), *arguments]
            with open(f"log{node}", "w") as log:
                started.append(subprocess.Popen(command, env=environment | sharing_a_gpu(node), stdout=log, stderr=log))
        return started

    yield start
    for process in started:
        process.terminate()
        process.wait()


def test_two_nodes_train_as_one_process_does(torchrun, monkeypatch):
    nodes = torchrun(2, "--opt-level", "O0", "--checkpoint", "both.pt")
    alone = in_this_process(monkeypatch, "--opt-level", "O0")
    assert [node.wait(600) for node in nodes] == [0, 0], Path("log0").read_text()
    assert "2 processes, data parallel" in Path("log0").read_text()
    assert "validation loss" not in Path("log1").read_text()
    assert_close(torch.load("both.pt", weights_only=True)["model"]["head.weight"], alone["model"]["head.weight"], 10)


@pytest.mark.filterwarnings("ignore:GradScaler is going to stop")
def test_a_killed_rank_stops_the_other_and_leaves_a_whole_checkpoint(torchrun, monkeypatch):
    nodes = torchrun(2, "--sharded", "--steps", "600")
    while not Path("gpt.pt").exists():
        assert [node.poll() for node in nodes] == [None, None], Path("log0").read_text()
        time.sleep(0.01)
    os.kill(int(Path("pid1").read_text()), signal.SIGKILL)
    assert [node.wait(600) != 0 for node in nodes] == [True, True]
    cause = "remote process exited" if is_on_nccl() else "no answer from another rank"
    assert cause in Path("log0").read_text()  # its own error: no launcher stopped it
    saved = torch.load("gpt.pt", weights_only=True)
    assert saved["sharded"]
    assert saved["step"] < 600
    resumed = in_this_process(monkeypatch, "--resume", "--stop-after", str(saved["step"] + 2))
    assert resumed["optimizer"]["state"]["step"] == saved["optimizer"]["state"]["step"] + 2
