"""Gathers the doctor's findings, and lays them out as text."""

import platform
import shlex
from pathlib import Path
from typing import Any

import torch

import apex
from apex._doctor.families import check_families, choose_path
from apex._doctor.leftovers import find_leftovers

Report = dict[str, Any]


def examine() -> Report:
    """`ok` is false only if a result is wrong. What merely slows things down is in `problems`."""
    devices: list[Report] = []
    problems: list[str] = []
    for device, name in _devices():
        path, why, problem = choose_path(device)
        problems += [problem] if problem else []
        # Cards of one model would compile and run the very same code.
        twin = next((other for other in devices if (other["name"], other["path"]) == (name, path)), None)
        families = [] if twin else check_families(device, path, why)
        devices.append({"device": str(device), "name": name, "path": path, "why": why, "families": families})
    failed = [(entry["device"], family) for entry in devices for family in entry["families"] if not family["ok"]]
    for where, family in failed:
        fix = "Set APEX_BACKEND=torch" if family["path"] == "triton" else "Reinstall PyTorch and apex"
        problems.append(f"{family['family']} failed on {where} ({family['failure']}). {fix}, and report it.")
    if leftovers := find_leftovers():
        problems.append(
            f"Parts of NVIDIA's Apex remain, and can shadow ours. Remove them: rm -r {shlex.join(leftovers)}"
        )
    if torch.version.cuda and not torch.cuda.is_available() and Path("/dev/nvidiactl").exists():
        problems.append(
            f"PyTorch sees no GPU. Check CUDA_VISIBLE_DEVICES, and that the driver runs CUDA {torch.version.cuda}."
        )
    if not torch.version.cuda and Path("/dev/nvidiactl").exists():
        problems.append("This machine has an NVIDIA driver, but PyTorch is a CPU build. Install a CUDA build.")
    return {"ok": not failed, "versions": _versions(), "devices": devices, "leftovers": leftovers, "problems": problems}


def as_text(report: Report) -> str:
    lines = [", ".join(f"{name} {version or 'none'}" for name, version in report["versions"].items())]
    lines.append(f"installed in {Path(apex.__file__).parent}")
    for device in report["devices"]:
        lines += ["", f"{device['device']} ({device['name']}): {device['path']} path; {device['why']}"]
        for family in device["families"]:
            verdict = f"ok, error {family['error']:.0e}" if family["ok"] else f"FAILED: {family['failure']}"
            note = "" if family["why"] == device["why"] else f"  ({family['why']})"
            lines.append(f"  {family['family']:32} {family['path']:8} {verdict}{note}")
    lines += ["", *(f"Problem: {problem}" for problem in report["problems"])]
    if not report["ok"]:
        lines.append("Some results are wrong.")
    else:
        lines.append("All results are right." if report["problems"] else "Everything works.")
    return "\n".join(lines)


def _devices() -> list[tuple[torch.device, str]]:
    gpus = [(torch.device("cuda", i), torch.cuda.get_device_name(i)) for i in range(torch.cuda.device_count())]
    return [(torch.device("cpu"), platform.machine()), *(gpus if torch.cuda.is_available() else ())]


def _versions() -> dict[str, str | None]:
    return {
        "apex": apex.__version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "triton": _triton_version(),
        "cuda": torch.version.cuda,
        "rocm": torch.version.hip,
    }


def _triton_version() -> str | None:
    try:
        import triton
    except Exception:  # the probe reports why, if a GPU needs it
        return None
    return triton.__version__
