"""Tiny pipelines with random weights, and helpers for calling them."""

import atexit
import copy
import shutil
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

import diffusers
import numpy as np
import torch
from PIL import Image

import prss

PARITY = Path(__file__).parent / "data" / "parity"
WHOLE = PARITY / "pipeline"
PROMPT = "a lighthouse on a rocky coast at dusk, oil painting"
OTHER = "a seaside light at twilight"
NEVER = prss.Thresholds(flag=1e9, ramp_start=1, ramp_end=2)
# Random weights give magnitudes of a few units, so this flags all and holds w strictly in (0, 1).
ALWAYS = prss.Thresholds(flag=0, ramp_start=0, ramp_end=30)


def rng(seed=0):
    return torch.Generator().manual_seed(seed)


def picture(seed=0, size=32):
    pixels = np.random.default_rng(seed).integers(0, 256, (size, size, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def relative_error(got, expected):
    return ((got - expected).norm() / expected.norm()).item()


def guard(pipe, thresholds=ALWAYS, paraphrases=(OTHER,), **options):
    options.setdefault("on_unresolved", "ignore")
    options.setdefault("method", "prss" if thresholds and not thresholds.detectors else None)
    return prss.Guard(pipe, thresholds, lambda prompt: paraphrases, **options)


def scored(thresholds, **scores):
    """With other ordinary scores for these detectors, whose names have `_` for a space."""
    keys = {name.replace("_", " "): own for name, own in scores.items()}
    changed = {key: replace(thresholds.detectors[key], scores=own) for key, own in keys.items()}
    return replace(thresholds, detectors=thresholds.detectors | changed)


def limited(thresholds, limit):
    """Every detector has this limit, and every prefilter passes all on."""
    cheap = "glance", "first magnitude"
    scores = {key: [-1e30 if key.endswith(cheap) else limit] * 100 for key in thresholds.detectors}
    return scored(thresholds, **scores)


def denoiser_of(pipe):
    return pipe.unet if hasattr(pipe, "unet") else pipe.transformer


@contextmanager
def counted_rows(pipe):
    """The number of rows in each denoiser call."""
    rows = []
    hook = denoiser_of(pipe).register_forward_hook(
        lambda module, args, out: rows.append(len(out[0]))
    )
    try:
        yield rows
    finally:
        hook.remove()


@contextmanager
def every_unets_rows():
    """The same for pipelines that a command loads itself."""
    rows = []

    def count(module, args, output):
        if isinstance(module, diffusers.UNet2DConditionModel):
            rows.append(len(output[0]))

    with torch.nn.modules.module.register_module_forward_hook(count):
        yield rows


@cache
def parity():
    pipe = diffusers.StableDiffusionPipeline.from_pretrained(WHOLE)
    pipe.set_progress_bar_config(disable=True)
    return pipe


@cache
def light():
    """The parity pipeline around a UNet of a quarter of the cost."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        changes = {"layers_per_block": 1, "attention_head_dim": 2}
        unet = diffusers.UNet2DConditionModel.from_config(parity().unet.config, **changes)
    (pipe := copy.deepcopy(parity())).unet = unet.eval()
    return pipe


def sd():
    return copy.deepcopy(light())


@cache
def folder():
    """Where that is saved, for the commands."""
    atexit.register(shutil.rmtree, scratch := tempfile.mkdtemp())
    light().save_pretrained(saved := Path(scratch, "pipeline"))
    return saved
