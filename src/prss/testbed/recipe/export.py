"""Writes the trained testbed as the package ships it."""

import json
import random
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKL, StableDiffusionPipeline, UNet2DConditionModel
from PIL import Image
from torch import Tensor
from transformers import CLIPImageProcessorPil, CLIPModel, CLIPTextModel, CLIPTokenizer

from ...hosts.diffusers.loading import load_pipeline
from ...paraphrasers.fixed import FixedParaphraser
from ...workflows.calibrate.run import calibrate
from .. import DATA
from . import captions, pictures
from .corpus import Corpus
from .denoiser import build_scheduler

CALIBRATION_PROMPTS = 1000
EVALUATION_PROMPTS = 200
PARAPHRASES = 25


def as_picture(image: Tensor) -> Image.Image:
    return Image.fromarray(((image + 1) * 127.5).round().byte().permute(1, 2, 0).numpy())


def write_models(
    out: Path,
    tokenizer: CLIPTokenizer,
    clip: CLIPModel,
    vae: AutoencoderKL,
    unet: UNet2DConditionModel,
) -> None:
    text_encoder = CLIPTextModel(clip.config.text_config)
    text_encoder.load_state_dict(clip.text_model.state_dict())
    for model in (text_encoder, clip, vae, unet):
        model.half().to(memory_format=torch.contiguous_format)
    parts = vae, text_encoder, tokenizer, unet, build_scheduler()
    pipe = StableDiffusionPipeline(*parts, None, None, requires_safety_checker=False)
    pipe.save_pretrained(out / "pipeline")
    processor = CLIPImageProcessorPil(
        size={"shortest_edge": pictures.SIZE},
        crop_size=pictures.SIZE,
        image_mean=[0.5] * 3,
        image_std=[0.5] * 3,
    )
    for part in (clip, tokenizer, processor):
        part.save_pretrained(out / "clip")


def write_prompts(out: Path, corpus: Corpus, seed: int) -> None:
    (planted := out / "planted").mkdir(parents=True, exist_ok=True)
    with (planted / "metadata.jsonl").open("w", encoding="utf-8") as metadata:
        for index, plant in enumerate(corpus.plants):
            name = f"{index:02}-{plant.kind}.png"
            as_picture(plant.images[0]).save(planted / name)
            row = {"file_name": name, "text": plant.caption, "kind": plant.kind}
            print(json.dumps(row), file=metadata)

    rng = random.Random(f"{seed}/prompts")
    ordinary = captions.ordinary_prompts(rng, CALIBRATION_PROMPTS + EVALUATION_PROMPTS)
    prompts = list(ordinary)
    calibration, evaluation = prompts[:CALIBRATION_PROMPTS], prompts[CALIBRATION_PROMPTS:]
    (out / "calibration.txt").write_text("\n".join(calibration) + "\n", "utf-8")
    (out / "ordinary.txt").write_text("\n".join(evaluation) + "\n", "utf-8")
    meanings = {plant.caption: plant.meaning for plant in corpus.plants}
    meanings |= {prompt: ordinary[prompt] for prompt in evaluation}
    lists = {
        p: captions.paraphrases(rng, meaning, p, PARAPHRASES) for p, meaning in meanings.items()
    }
    FixedParaphraser(lists).save(out / "paraphrases.jsonl")


def write_thresholds(
    out: Path, name: str, seed: int, work: Path, prompts: Path = DATA, **arguments: Any
) -> None:
    """Calibrated as a user would who doesn't know what was memorized: without references."""
    pipe = load_pipeline(str(out / "pipeline"), torch.device("cpu"))
    pipe.register_to_config(_name_or_path=name)
    texts = (prompts / "calibration.txt").read_text("utf-8").splitlines()
    arguments |= {"seed": seed, "batch_size": 32, "checkpoint": work / "calibration"}
    calibrate(pipe, texts, **arguments).save(out / "thresholds.json")
