"""Timing, process isolation and result files. Nothing here needs the reference data."""

import json
import math
import multiprocessing
import os
import platform
import signal
import statistics
import subprocess
import time
import warnings
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import torch

DEFAULT_DEVICE = torch.accelerator.current_accelerator(check_available=True) or "cpu"
DEVICE = torch.device(os.environ.get("FEINT_DEVICE") or DEFAULT_DEVICE)
SCALE = float(os.environ.get("FEINT_BENCHMARK_SCALE", 1))
"""Multiplies image counts and long step counts. A small value gives a smoke test."""

REPOSITORY = Path(__file__).parents[1]
RESULTS_DIRECTORY = REPOSITORY / "benchmarks/results"
PACKAGES = (
    "torch timm adv-lib adversarial-robustness-toolbox foolbox pyautoattack "
    "torchattack torchattacks"
)
MAX_REPEATS = 25


@dataclass(frozen=True)
class Comparison:
    """Median times of Feint and its fastest peer, and the outputs of Feint and of every peer."""

    fastest_peer: str
    peer_seconds: float
    feint_seconds: float
    feint_output: object
    peer_outputs: dict

    def get_timing_columns(self):
        return {
            "fastest_peer": self.fastest_peer,
            "peer_seconds": self.peer_seconds,
            "feint_seconds": self.feint_seconds,
            "speedup": self.peer_seconds / self.feint_seconds,
        }

    def compute_strength_columns(self, name, metric):
        """Apply `metric`, for which lower is stronger, to Feint and to the strongest peer."""
        return {
            f"peer_{name}": min(map(metric, self.peer_outputs.values())),
            f"feint_{name}": metric(self.feint_output),
        }


def scale_count(count, minimum=2):
    return max(int(count * SCALE), min(count, minimum))


def measure_seconds(function, clock=time.perf_counter):
    """Return the time of `function()`, by default on the wall clock, and its result."""
    synchronize = torch.get_device_module(DEVICE).synchronize
    synchronize()
    start, result = clock(), function()
    synchronize()
    return clock() - start, result


def count_repeats(seconds_per_call, min_repeats, min_seconds):
    """Return the repeat count that fills `min_seconds`, within [min_repeats, MAX_REPEATS]."""
    return scale_count(max(min_repeats, min(MAX_REPEATS, int(min_seconds / seconds_per_call))), 1)


def compare_speed(run_feint, peers, *, min_repeats=2, min_seconds=2.0, clock=time.perf_counter):
    """Time `run_feint` and the fastest of `peers` alternately.

    Args:
        run_feint: A function without arguments.
        peers: Functions without arguments, by library name.
        min_repeats: Minimum number of timed calls of each side.
        min_seconds: Short calls repeat until the peer has run for this long.
        clock: Returns the current time in seconds.
    """
    trials = {}
    for name, run_peer in peers.items():
        torch.manual_seed(0)
        seconds, output = measure_seconds(run_peer, clock)
        if seconds < min_seconds / 2:  # One-time initialization can dominate a short first call.
            seconds = min(seconds, measure_seconds(run_peer, clock)[0])
        trials[name] = seconds, output
    fastest_peer = min(trials, key=lambda name: trials[name][0])
    peer_times, feint_times = [trials[fastest_peer][0]], []
    for index in range(count_repeats(peer_times[0], min_repeats, min_seconds)):
        if index:
            peer_times.append(measure_seconds(peers[fastest_peer], clock)[0])
        seconds, feint_output = measure_seconds(run_feint, clock)
        feint_times.append(seconds)
    medians = statistics.median(peer_times), statistics.median(feint_times)
    peer_outputs = {name: output for name, (_, output) in trials.items()}
    return Comparison(fastest_peer, *medians, feint_output, peer_outputs)


def run_in_process(function, *arguments, timeout=None):
    """Call `function(*arguments)` in a new interpreter. Return an error message, or None."""
    process = multiprocessing.get_context("spawn").Process(
        target=_call_in_process_group, args=(function, *arguments)
    )
    process.start()
    try:
        process.join(timeout)
        exit_code = process.exitcode
    finally:
        if process.is_alive():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
    if exit_code is None:
        return f"timeout after {timeout} s"
    return f"exit code {exit_code}" if exit_code else None


def _call_in_process_group(function, *arguments):
    os.setpgid(0, 0)  # A timeout then also ends this process's children.
    warnings.simplefilter("ignore")  # The peers emit deprecation warnings.
    function(*arguments)


def get_commit(directory):
    """Return the commit of `directory`, with `-dirty` if its Python files are modified."""

    def run_git(*arguments):
        command = ["git", "-C", str(directory), *arguments]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()

    try:
        commit = run_git("rev-parse", "--short", "HEAD")
        is_modified = bool(run_git("status", "--porcelain", "--", "*.py"))
    except FileNotFoundError:
        return "unknown"
    return (commit or "unknown") + "-dirty" * is_modified


def get_hardware_name():
    if DEVICE.type == "cuda":
        return torch.cuda.get_device_name(DEVICE)
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    name = names[0] if names else platform.processor() or platform.machine()
    features = [torch.backends.cpu.get_cpu_capability()]
    if any("bf16" in line for line in lines):
        features.append("bfloat16")
    return f"{name} ({', '.join(features)})"


def describe_environment():
    versions = {"python": platform.python_version()}
    for package in PACKAGES.split():
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "commit": get_commit(REPOSITORY),
        "hardware": get_hardware_name(),
        "device": str(DEVICE),
        "threads": torch.get_num_threads(),
        "scale": SCALE,
        "versions": versions,
    }


def write_json(path, content):
    """Replace `path` atomically, so that an interrupted run leaves a valid file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(".tmp")
    temporary_path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
    temporary_path.replace(path)


def record_rows(path, description, rows, **extra_fields):
    """Print each of `rows` as it is computed, then write them to `path` and return them."""
    environment, start, completed_rows = describe_environment(), time.perf_counter(), []
    for row in rows:
        print(path.stem, json.dumps(row), flush=True)
        # JSON has no infinity, which is the median distance if most attacks fail.
        completed_rows.append({key: None if row[key] == math.inf else row[key] for key in row})
    content = {"description": description, "environment": environment, **extra_fields}
    if speedups := [row["speedup"] for row in completed_rows if "speedup" in row]:
        content["geometric_mean_speedup"] = statistics.geometric_mean(speedups)
    write_json(path, content | {"rows": completed_rows})
    print(f"Wrote {path} after {time.perf_counter() - start:.0f} s.", flush=True)
    return completed_rows
