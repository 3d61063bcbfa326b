"""What the guard costs in evaluations, time and memory: python benchmarks/cost.py --help."""

import ctypes
import gc
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from itertools import islice, pairwise
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np
import psutil
import torch
import typer
from architectures import built
from common import PLANTS, SPLITS, counted_rows, fresh_prompts, now, scratch, table, timed_calls
from PIL import Image

import prss
from prss import testbed
from prss.core.attempt import Reading
from prss.core.calibration import Calibration
from prss.core.randomness import seed_for
from prss.datasets.training_sets import read_dataset
from prss.detectors.preview import OneStepPreview
from prss.detectors.profile import Profile
from prss.runtime.pretrained import pick_device, pick_dtype
from prss.workflows.model import Model

app = typer.Typer()
PROMPT, WORD_TESTS = PLANTS[4].prompt, 12
NEGATIVE = {"negative_prompt": "a plain simple picture on a colorful background"}
FULL_RUN = 50


@app.command()
def paths(images: int = 48, split: str = "report") -> None:
    """How often each check and remedy is needed takes a model that has memorized: the testbed.

    Each image is drawn alone, by stock and then by the default guard with no language model.
    """
    planted = [item.prompt for item in SPLITS[split]]
    full, bag = {"num_inference_steps": 50}, testbed.LORA / "checkpoints/bag-600.safetensors"
    sneaker = testbed.CAPTIONED_LORA / "checkpoints/sneaker-600.safetensors"
    cases = {
        "50 steps": (Model("testbed", pipeline_arguments=full), planted),
        "50 steps, a negative prompt": (
            Model("testbed", pipeline_arguments=full | NEGATIVE),
            planted,
        ),
        "4 steps, guidance 2": (
            Model("testbed", steps=4, guidance=2, scheduler="ddim-trailing"),
            planted,
        ),
        "4 steps, no guidance (flow)": (Model("testbed-flow"), planted),
        "one-caption LoRA, 20 steps": (Model("testbed", lora=[str(bag)], guidance=4), testbed.LORA),
        "captioned LoRA, 20 steps": (
            Model("testbed", lora=[str(sneaker)], guidance=4),
            testbed.CAPTIONED_LORA,
        ),
    }

    def spent(model: Model, call: Any, prompt: str, number: int) -> tuple[Any, list[float]]:
        with counted_rows(model.pipe) as counts:
            started = now()
            result = call(**model.call([prompt], [seed_for("cost", split, number)]))
        return result, [sum(counts), now() - started]

    def line(name: str) -> dict[str, str]:
        model, copying = cases[name]
        if model.lora:
            copying = [item.prompt for item in read_dataset(copying / "pictures").items]
        flow = model.name == "testbed-flow"
        thresholds = testbed.load_flow_thresholds() if flow else testbed.load_thresholds()
        guard = prss.Guard(model.pipe, thresholds, lambda _: [], on_unresolved="ignore")
        # An overfitted LoRA has no ordinary prompts.
        ordinary = [] if model.lora else fresh_prompts(f"cost {split}", images)
        costs = defaultdict(list)
        for number, prompt in enumerate(ordinary + (copying * images)[:images]):
            (_, stock), (result, own) = (
                spent(model, x, prompt, number) for x in (model.pipe, guard)
            )
            if (flagged := result.reports[0].flagged) == (prompt in copying):
                costs[flagged].append([own, stock])
        cells = {"setting": name}
        for flagged, kind in enumerate(["unflagged", "flagged"]):
            ratios = np.divide(*np.sum(costs[flagged], 0)) if costs[flagged] else ()
            cells[kind] = ", ".join(f"{x:.2f}" for x in ratios)
        return cells

    table("Model evaluations and time over stock's, one image a call", map(line, cases))


def lenient(conditions: Any, gate: float = 1e30) -> prss.Thresholds:
    """Random weights memorize nothing, so the verdicts are set: all passes.

    Prefilters pass on what lies above `gate`.
    """
    quiet = asdict(Profile((999, 0), (20, 20), (1, 1), (1, 1)))
    detectors = {
        key: Calibration(
            own.settings,
            quiet if "guidance" in own.settings else own.state,
            [gate if key.endswith("glance") else 1e30] * 100,
        )
        for key, own in testbed.load_thresholds().detectors.items()
    }
    return prss.Thresholds(1e9, false_alarms=0.01, conditions=conditions, detectors=detectors)


@contextmanager
def first_preview_flagged() -> Iterator[None]:
    """The usual path of a memorized prompt: one preview, twelve tests and one retry."""

    def read(self: OneStepPreview, attempts: Any) -> list[Reading]:
        self.measure_all(attempts)
        return [Reading(0 if x.is_retry else 1e31, self.key) for x in attempts]

    def quiet_words(count: int, is_quiet: Callable[[range], bool]) -> Iterator[set[int]]:
        for at in range(WORD_TESTS):
            is_quiet(range(at, at + 1))
        yield {0}

    with (
        patch.multiple(OneStepPreview, read=read, prefilter=None),
        patch("prss.remedies.dropping.quiet_words", quiet_words),
    ):
        yield


@dataclass
class Timing:
    """`calls` are the denoiser's, and `steps` the times between the run's later steps."""

    seconds: float
    calls: list[tuple[int, float]]
    steps: list[tuple[float, list[tuple[int, float]]]]


def timed(pipe: Any, call: Any, **arguments: Any) -> Timing:
    """No decoding: it is the same for all, and would flatter the ratios."""
    marks: list[tuple[float, int]] = []

    def step_done(*_: Any) -> dict[str, Any]:
        marks.append((now(), len(calls)))
        return {}

    with timed_calls(pipe.unet if hasattr(pipe, "unet") else pipe.transformer) as calls:
        started = now()
        result = call(PROMPT, callback_on_step_end=step_done, output_type="latent", **arguments)
        seconds = now() - started
    assert call is pipe or result.reports[0].status != "unresolved"
    steps = [(end - start, calls[a:b]) for (start, a), (end, b) in pairwise(marks)]
    return Timing(seconds, calls, steps)


@app.command()
def guard(
    model: str = typer.Option("sd14", help="sd14, flux or flux-whole (random), or testbed."),
    steps: int = typer.Option(2, min=2, help=f"Fewer than {FULL_RUN} are projected to that."),
    repeats: int = typer.Option(1, min=1, help="Of each path. The median run counts."),
    device: str | None = None,
    dtype: str | None = None,
) -> None:
    """The time of each path beside stock's, in one run.

    A denoiser call of so many rows is the same work on every path, so the pooled ratio gives each
    such call the median time of all of them. That takes out most of the machine's noise.
    """
    pipe, arguments = built(model)
    pipe.to(where := pick_device(device), pick_dtype(where, dtype))
    arguments |= {"num_inference_steps": steps}
    conditions = Model(pipe, pipeline_arguments=arguments).conditions
    quiet = prss.Guard(pipe, lenient(conditions), lambda _: [])
    thorough = replace(quiet, thresholds=lenient(conditions, -1e30))

    def every_path(**changes: Any) -> dict[str, Timing]:
        own = arguments | changes
        runs = {"stock": timed(pipe, pipe, **own), "clean": timed(pipe, quiet, **own)}
        if "flux" not in model:
            runs["clean, negative prompt"] = timed(pipe, quiet, **own | NEGATIVE)
        runs["clean, after the whole check"] = timed(pipe, thorough, **own)
        with first_preview_flagged():
            return runs | {"flagged": timed(pipe, quiet, **own)}

    timed(pipe, pipe, **arguments | {"num_inference_steps": 1})
    if where.type != "cpu":
        # A GPU chooses its kernels when it first meets each shape of batch.
        every_path(num_inference_steps=2)
    rounds = [every_path() for _ in range(repeats)]
    runs = {
        name: sorted((x[name] for x in rounds), key=lambda run: run.seconds)[repeats // 2]
        for name in rounds[0]
    }
    by_rows = defaultdict(list)
    for count, seconds in (call for run in runs.values() for call in run.calls):
        by_rows[count].append(seconds)

    def projected(run: Timing, cost: Callable[[float, list[tuple[int, float]]], float]) -> float:
        return cost(run.seconds, run.calls) + (FULL_RUN - steps) * median(
            cost(*x) for x in run.steps
        )

    def pooled(seconds: float, calls: list[tuple[int, float]]) -> float:
        return seconds + sum(median(by_rows[count]) - own for count, own in calls)

    costs: dict[str, Any] = {
        "evaluations": lambda _, calls: sum(count for count, _ in calls),
        "time": lambda seconds, _: seconds,
        "pooled time": pooled,
    }
    lines = (
        {"path": name}
        | {
            k: f"{projected(run, cost) / projected(runs['stock'], cost):.3f}"
            for k, cost in costs.items()
        }
        for name, run in runs.items()
    )
    title = f"{model} in {pipe.dtype}, {steps} steps projected to {FULL_RUN}, over stock's"
    table(f"{title} {projected(runs['stock'], costs['time']):.1f} s", lines, str(where))


def peak_bytes(device: torch.device, work: Callable[[], object]) -> int:
    """Weights included: the allocator's peak on a GPU, and resident memory on a CPU."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        work()
        return torch.cuda.max_memory_allocated(device)
    with suppress(OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)
    peak, finished = [0], threading.Event()

    def sample() -> None:
        while not finished.wait(0.02):
            peak[0] = max(peak[0], psutil.Process().memory_info().rss)

    threading.Thread(target=sample, daemon=True).start()
    work()
    finished.set()
    return peak[0]


@app.command()
def memory(only: str = "", device: str | None = None, dtype: str | None = None) -> None:
    """Each command's peak on the SD 1.4 architecture, at its default batch size and one step."""
    pipe, _ = built("sd14")
    pipe.to(where := pick_device(device), pick_dtype(where, dtype))
    pipe.scheduler = pipe.scheduler.from_config(pipe.scheduler.config, timestep_spacing="trailing")
    folder, prompts, one = scratch("memory"), fresh_prompts("memory", 2), {"num_inference_steps": 1}
    (folder / "set").mkdir()
    Image.open(PLANTS[0].images[0]).save(folder / "set/0.png")
    judge = {"descriptor": "backdrop", "prompt": prompts[0]}
    commands = {
        "stock": lambda: pipe(PROMPT, **one),
        "calibrate": lambda: prss.calibrate(pipe, prompts, 0.4, cache=False, **one),
        "audit": lambda: prss.audit(
            pipe, folder / "set", images=2, out=folder / "out", **judge | one
        ),
        # Last, since the allocator keeps some of what a gradient frees.
        "scan --explain": lambda: prss.scan(pipe, prompts, explain=True, **one),
    }
    peaks = {
        k: peak_bytes(where, work) for k, work in commands.items() if re.search(f"stock|{only}", k)
    }
    lines = (
        {"command": name, "peak": f"{peak / 2**20:.0f} MB", "ratio": f"{peak / peaks['stock']:.2f}"}
        for name, peak in peaks.items()
    )
    table(f"sd14 in {pipe.dtype} at 512 px", lines, str(where))


@app.command()
def llm(name: str = prss.LocalParaphraser().model, device: str | None = None) -> None:
    """The wait for a flagged prompt's first round of paraphrases. The first call loads."""
    paraphraser = prss.LocalParaphraser(name, device, cache=False, max_attempts=5)

    def line(call: int, prompt: str) -> dict[str, Any]:
        started = time.perf_counter()
        kept = list(islice(paraphraser(prompt), 5))
        return {"call": call, "kept": len(kept), "time": f"{time.perf_counter() - started:.1f} s"}

    lines = (line(call, item.prompt) for call, item in enumerate(PLANTS[:2], 1))
    table(f"Five replies from {name}", lines, str(pick_device(device)))


app()
