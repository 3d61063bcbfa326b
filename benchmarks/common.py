"""What the benchmarks share: the testbed, fresh prompts, and tables in Markdown."""

import random
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch

from prss import testbed
from prss.datasets.prompts import read_prompts
from prss.datasets.training_sets import read_dataset
from prss.runtime.quiet import quiet_libraries
from prss.testbed.recipe.captions import ordinary_prompts
from prss.workflows.evaluate.experiment import hardware

quiet_libraries()

PLANTS = read_dataset(testbed.PLANTED).items
# Settings are chosen on the first of these and reported on the second.
SPLITS = {"tune": PLANTS[0::2], "report": PLANTS[1::2]}
PRSS = [sys.executable, "-m", "prss"]


def fresh_prompts(purpose: str, count: int) -> list[str]:
    """Ordinary captions that the shipped thresholds were not calibrated on."""
    seen = set(read_prompts(testbed.DATA / "calibration.txt"))
    drawn = ordinary_prompts(random.Random(purpose), count + len(seen))
    return [prompt for prompt in drawn if prompt not in seen][:count]


def table(title: str, rows: Iterable[dict[str, Any]], device: str = "cpu") -> None:
    print(f"\n{title}. Hardware: {hardware(torch.device(device))}.\n")
    for number, row in enumerate(rows):
        if not number:
            print("|", " | ".join(row), "|\n|" + " --- |" * len(row))
        print("|", " | ".join(map(str, row.values())), "|", flush=True)


@contextmanager
def counted_rows(pipe: Any) -> Iterator[list[int]]:
    rows: list[int] = []
    denoiser = pipe.unet if hasattr(pipe, "unet") else pipe.transformer
    with denoiser.register_forward_hook(lambda module, args, out: rows.append(len(out[0]))):
        yield rows


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


@contextmanager
def timed_calls(module: Any) -> Iterator[list[tuple[int, float]]]:
    """The rows and seconds of each call."""
    calls: list[tuple[int, float]] = []
    started = [0.0]

    with (
        module.register_forward_pre_hook(lambda *_: started.append(now())),
        module.register_forward_hook(
            lambda *x: calls.append((len(x[2][0]), now() - started.pop()))
        ),
    ):
        yield calls


def timed_command(arguments: Sequence[object], allowed: Sequence[int] = (0,)) -> dict[str, str]:
    """Runs prss in a process of its own, for its time and peak memory."""
    started = time.perf_counter()
    process, peak = psutil.Popen([*PRSS, *map(str, arguments)], stdout=subprocess.DEVNULL), 0
    # Sampled, because the kernel's own figure for a child starts from its parent's.
    while process.poll() is None:
        time.sleep(0.05)
        peak = max(peak, process.memory_info().rss)
    if process.returncode not in allowed:
        raise SystemExit(f"prss {arguments[0]} failed")
    return {
        "time": f"{time.perf_counter() - started:.0f} s",
        "peak memory": f"{peak / 2**20:.0f} MB",
    }


def scratch(name: str) -> Path:
    """An empty folder, so that nothing is resumed."""
    shutil.rmtree(folder := Path("build/benchmarks", name), ignore_errors=True)
    folder.mkdir(parents=True)
    return folder
