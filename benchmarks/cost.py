"""What the guard costs in time and memory: python benchmarks/cost.py --help."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice, product
from operator import attrgetter
from statistics import median
from typing import Any

import psutil
import torch
import typer
from common import PLANTS, table
from diffusers import AutoencoderKL, StableDiffusionPipeline, UNet2DConditionModel
from transformers import CLIPTextConfig, CLIPTextModel

import prss
from prss import testbed
from prss.core.profile import Profile
from prss.io.pretrained import pick_device, pick_dtype

app = typer.Typer()
PROMPT = PLANTS[0].prompt
CANDIDATES = ["a red tee", "one green bag", "the blue boot", "a yellow dress", "a"]
FULL_RUN = 50
SD14_UNET_PARAMETERS = 859_520_964


def sd14_with_random_weights() -> Any:
    small = testbed.load_pipeline()
    small.tokenizer.model_max_length = 77
    text = CLIPTextConfig(hidden_size=768, intermediate_size=3072, num_attention_heads=12)
    unet = UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
    assert unet.num_parameters() == SD14_UNET_PARAMETERS
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
    )
    parts = vae.eval(), CLIPTextModel(text).eval(), small.tokenizer, unet.eval(), small.scheduler
    pipe = StableDiffusionPipeline(*parts, None, None, requires_safety_checker=False)
    pipe.set_progress_bar_config(disable=True)
    return pipe


@torch.no_grad()
def four_row_loop(pipe: Any, steps: int, step_done: Callable[..., Any]) -> None:
    """The plain way: score each prompt with two rows, then predict [u, p, u, x] at every step."""
    u, p, *candidates = (
        pipe.encode_prompt(text, pipe.device, 1, False)[0] for text in ["", PROMPT, *CANDIDATES]
    )
    pipe.scheduler.set_timesteps(steps, pipe.device)
    side = pipe.unet.config.sample_size
    latent = torch.randn(1, 4, side, side).to(p)

    def predict(timestep: Any, *texts: torch.Tensor) -> Any:
        rows = latent.repeat(len(texts), 1, 1, 1)
        return pipe.unet(rows, timestep, torch.cat(texts)).sample.split(1)

    first = pipe.scheduler.timesteps[0]
    scores = [torch.dist(*predict(first, u, text)).item() for text in [p, *candidates]]
    x = candidates[min(range(len(candidates)), key=lambda index: scores[index + 1])]
    for timestep in pipe.scheduler.timesteps:
        _, by_p, _, by_x = predict(timestep, u, p, u, x)
        latent = pipe.scheduler.step(by_p + 7.5 * (by_x - by_p), timestep, latent)[0]
        step_done()


def contenders(pipe: Any) -> dict[str, Callable[[int, Callable[..., Any]], None]]:
    def through(call: Any, flagged: bool = False) -> Callable[[int, Callable[..., Any]], None]:
        def run(steps: int, step_done: Callable[..., Any]) -> None:
            # No decoding: it is the same for all, and would flatter both ratios.
            settings = {"num_inference_steps": steps, "output_type": "latent"}
            result = call(PROMPT, callback_on_step_end=step_done, **settings)
            if call is not pipe:
                (report,) = result.reports
                assert report.flagged == flagged == (report.prompt_used != PROMPT)

        return run

    def guard(method: str, flag: float) -> prss.Guard:
        lenient = Profile((999, 0), (20, 20), (1, 1), (1, 1), 7.5, scores=(0.0,) * 100)
        # This ramp is on at every step, which is the worst case.
        thresholds = prss.Thresholds(flag, 0, 1e-6, false_alarms=0.01, profile=lenient)
        return prss.Guard(pipe, thresholds, lambda _: CANDIDATES, method, on_unresolved="ignore")

    return {
        "stock": through(pipe),
        "prss, unflagged": through(guard("prss", 1e9)),
        "watch, unflagged": through(guard("watch", 1e9)),
        "prss, flagged": through(guard("prss", 0), flagged=True),
        "four-row loop": lambda steps, step_done: four_row_loop(pipe, steps, step_done),
    }


@contextmanager
def peak_bytes(device: torch.device) -> Iterator[list[int]]:
    """Weights included: the allocator's peak on a GPU, and resident memory on a CPU."""
    peak, finished = [0], threading.Event()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        yield peak
        peak[0] = torch.cuda.max_memory_allocated(device)
        return

    def sample() -> None:
        while not finished.wait(0.02):
            peak[0] = max(peak[0], psutil.Process().memory_info().rss)

    threading.Thread(target=sample, daemon=True).start()
    yield peak
    finished.set()


@dataclass
class StepTime:
    """One step's time, and the rows and time of each denoiser call in it."""

    seconds: float
    calls: list[tuple[int, float]]

    @property
    def outside_denoiser(self) -> float:
        return self.seconds - sum(seconds for _, seconds in self.calls)


def timed(pipe: Any, contender: Callable[..., None], steps: int) -> tuple[list[StepTime], int]:
    """The steps, of which the first includes all preparation, and the peak memory."""
    done: list[StepTime] = []
    calls: list[tuple[int, float]] = []
    since: dict[str, float] = {}

    def lap(name: str) -> float:
        if pipe.device.type == "cuda":
            torch.cuda.synchronize()
        before, since[name] = since.get(name, 0), time.perf_counter()
        return since[name] - before

    def step_done(*_: Any) -> dict[str, Any]:
        done.append(StepTime(lap("step"), calls.copy()))
        calls.clear()
        return {}

    def before_call(*_: Any) -> None:
        lap("call")

    with (
        pipe.unet.register_forward_pre_hook(before_call),
        pipe.unet.register_forward_hook(lambda *x: calls.append((len(x[2][0]), lap("call")))),
        peak_bytes(pipe.device) as peak,
    ):
        lap("step")
        contender(steps, step_done)
    return done, peak[0]


@app.command()
def guard(
    model: str = typer.Option("sd14", help="sd14, with random weights, or testbed."),
    steps: int = typer.Option(3, min=2, help=f"Fewer than {FULL_RUN} are projected to that."),
    rounds: int = 2,
    device: str | None = None,
    dtype: str | None = None,
) -> None:
    """Each contender in turn, round after round.

    A denoiser call of so many rows is the same work for every contender, so the pooled ratio gives
    each such call the median time of all of them. That takes out most of the machine's noise.
    """
    torch.manual_seed(0)
    pipe = testbed.load_pipeline() if model == testbed.NAME else sd14_with_random_weights()
    pipe.to(where := pick_device(device), pick_dtype(where, dtype))
    runs = contenders(pipe)
    runs["stock"](1, lambda *_: {})
    timings: dict[str, list[list[StepTime]]] = defaultdict(list)
    peaks: dict[str, int] = defaultdict(int)
    by_rows: dict[int, list[float]] = defaultdict(list)
    for _, (name, contender) in product(range(rounds), runs.items()):
        run, peak = timed(pipe, contender, steps)
        timings[name].append(run)
        peaks[name] = max(peaks[name], peak)
        for rows, seconds in (call for step in run for call in step.calls):
            by_rows[rows].append(seconds)
    usual = {rows: median(times) for rows, times in by_rows.items()}

    def projected(name: str, measure: Callable[[StepTime], float]) -> float:
        later = median(measure(step) for run in timings[name] for step in run[1:])
        return median(measure(run[0]) for run in timings[name]) + (FULL_RUN - 1) * later

    def ratio(name: str, measure: Callable[[StepTime], float]) -> str:
        return f"{projected(name, measure) / projected('stock', measure):.3f}"

    def pooled(step: StepTime) -> float:
        return step.outside_denoiser + sum(usual[rows] for rows, _ in step.calls)

    lines = (
        {
            "run": name,
            "rows": f"{projected(name, lambda step: sum(rows for rows, _ in step.calls)):.0f}",
            "time": f"{projected(name, attrgetter('seconds')):.2f} s",
            "outside the denoiser": f"{projected(name, attrgetter('outside_denoiser')):.2f} s",
            "time ratio": ratio(name, attrgetter("seconds")),
            "pooled ratio": ratio(name, pooled),
            "memory ratio": f"{peaks[name] / peaks['stock']:.3f}",
        }
        for name in runs
    )
    title = f"{model} in {pipe.dtype}, {rounds} x {steps} steps projected to {FULL_RUN}"
    table(f"{title}; stock's peak is {peaks['stock'] / 2**20:.0f} MB", lines, str(where))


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
