"""What the guard costs in time and memory: python benchmarks/cost.py --help."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

import psutil
import torch
import typer
from common import PLANTS, counted_rows, table
from diffusers import AutoencoderKL, StableDiffusionPipeline, UNet2DConditionModel
from transformers import CLIPTextConfig, CLIPTextModel

import prss
from prss import testbed
from prss.method.profile import Profile
from prss.pretrained import pick_device, pick_dtype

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
class Timing:
    first_step: float
    later_steps: list[float]
    outside_denoiser: float
    rows: int
    peak: int


def timed(pipe: Any, contender: Callable[..., None], steps: int) -> Timing:
    marks: list[float] = []
    inside: list[float] = []

    def now() -> float:
        if pipe.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    with (
        counted_rows(pipe) as rows,
        pipe.unet.register_forward_pre_hook(lambda *_: inside.append(-time.perf_counter())),
        pipe.unet.register_forward_hook(lambda *_: inside.append(time.perf_counter())),
        peak_bytes(pipe.device) as peak,
    ):
        started = now()
        contender(steps, lambda *_: marks.append(now()) or {})
        total = now() - started
    later = [after - before for before, after in pairwise(marks)]
    return Timing(total - sum(later), later, total - sum(inside), sum(rows), peak[0])


@app.command()
def guard(
    model: str = typer.Option("sd14", help="sd14, with random weights, or testbed."),
    steps: int = typer.Option(3, min=2, help=f"Fewer than {FULL_RUN} are projected to that."),
    rounds: int = 2,
    device: str | None = None,
    dtype: str | None = None,
) -> None:
    """Each contender in turn, round after round. The quickest of each kind of step counts."""
    torch.manual_seed(0)
    pipe = testbed.load_pipeline() if model == testbed.NAME else sd14_with_random_weights()
    pipe.to(where := pick_device(device), pick_dtype(where, dtype))
    runs = contenders(pipe)
    runs["stock"](1, lambda *_: {})
    timings: dict[str, list[Timing]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, contender in runs.items():
            timings[name].append(timed(pipe, contender, steps))

    def seconds(own: list[Timing]) -> float:
        later = min(step for timing in own for step in timing.later_steps)
        return min(timing.first_step for timing in own) + (FULL_RUN - 1) * later

    def peak(own: list[Timing]) -> int:
        return max(timing.peak for timing in own)

    lines = (
        {
            "run": name,
            f"rows in {steps} steps": own[0].rows,
            "outside the denoiser": f"{min(x.outside_denoiser for x in own):.3f} s",
            f"time for {FULL_RUN} steps": f"{seconds(own):.2f} s",
            "time ratio": f"{seconds(own) / seconds(timings['stock']):.3f}",
            "peak memory": f"{peak(own) / 2**20:.0f} MB",
            "memory ratio": f"{peak(own) / peak(timings['stock']):.3f}",
        }
        for name, own in timings.items()
    )
    table(f"{model}, {pipe.dtype}, {rounds} rounds", lines, str(where))


@app.command()
def llm(name: str = prss.LocalParaphraser().model, device: str | None = None) -> None:
    """The wait for a flagged prompt's first round of paraphrases. The first call loads."""
    paraphraser = prss.LocalParaphraser(name, device, cache=False, max_attempts=5)

    def line(call: int, prompt: str) -> dict[str, Any]:
        started = time.perf_counter()
        kept = list(islice(paraphraser(prompt), 5))
        return {"call": call, "kept": len(kept), "time": f"{time.perf_counter() - started:.1f} s"}

    lines = (line(call, item.prompt) for call, item in enumerate(PLANTS[:3], 1))
    table(f"Five replies from {name}", lines, str(pick_device(device)))


app()
