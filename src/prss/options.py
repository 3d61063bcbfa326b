"""Every option that the commands and the library's functions share, with its help.

Nothing here imports torch, so that `prss --help` is quick.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import typer

MAX_SIDE = 4096
MAX_STEPS = 999
_TEXT, _PATH = {"parser": str, "metavar": "TEXT"}, {"parser": Path, "metavar": "PATH"}


def _in(panel: str) -> Any:
    return lambda text, **limits: typer.Option(help=text, rich_help_panel=panel, **limits)


_model, _guard, _paraphrases, _descriptor = map(
    _in, ["Model", "Guard", "Paraphrases", "Copy descriptor"]
)

Column = Annotated[
    str | None, typer.Option(help="The column of prompts, if not prompt, caption or text.")
]
BatchSize = Annotated[int, typer.Option(min=1, max=1024, help="The most images at a time.")]
ReferenceFolder = Annotated[
    Path | None, typer.Option(help="A folder of images that must not be reproduced.")
]
TestPrompts = Annotated[
    list[str] | None,
    typer.Option(
        help="A prompt that the LoRA should follow. The default puts its subject in four"
        " colours and four places."
    ),
]
Clip = Annotated[
    str | None, typer.Option(help="The model that scores test prompts. The default is SigLIP base.")
]
HidePictures = Annotated[
    bool,
    typer.Option(
        "--hide-pictures",
        help="Leave the training pictures out of report.html, and blur their copies there.",
    ),
]


@dataclass(kw_only=True)
class LoadingOptions:
    """docs/reference/models.md describes them."""

    scheduler: Annotated[
        str | None, _model("The sampler, such as euler, dpm++, lcm or euler-trailing.")
    ] = None
    lora: Annotated[
        list[str] | None,
        _model("A LoRA's file, folder or hub id. Add :0.8 to set its strength. May be repeated."),
    ] = None
    model_config: Annotated[
        str | None,
        _model(
            "The hub id or folder that has a single-file model's configuration and other parts."
        ),
    ] = None
    text_encoder: Annotated[
        list[Path] | None, _model("A text encoder's own file. May be repeated.")
    ] = None
    vae: Annotated[Path | None, _model("The VAE's own file.")] = None
    dtype: Annotated[
        str | None,
        _model(
            "The precision: fp32, fp16 or bf16. The default is fp32 on a CPU, and the "
            "model's usual one on a GPU."
        ),
    ] = None
    variant: Annotated[
        str | None, _model("Which variant of the weights to load, such as fp16.")
    ] = None
    revision: Annotated[str | None, _model("A branch, tag or commit on the hub.")] = None
    offload: Annotated[
        str | None,
        _model("Keep weights on the CPU until they are needed. Give model, group or sequential."),
    ] = None
    prediction_type: Annotated[
        str | None,
        _model("What the model predicts, if its file doesn't say: epsilon or v_prediction."),
    ] = None


@dataclass(kw_only=True)
class ModelOptions(LoadingOptions):
    # In Python, those of the type Any also take the object that they name.
    model: Annotated[
        Any,
        _model("The image model. Give a hub id, a folder, a checkpoint file, or testbed.", **_TEXT),
    ] = None
    thresholds: Annotated[Any, _model("A file from prss calibrate.", **_PATH)] = None
    steps: Annotated[
        int | None,
        _model(
            "The number of denoising steps. The default is the calibrated one, or the model's own.",
            min=1,
            max=MAX_STEPS,
        ),
    ] = None
    seed: Annotated[int | None, _model("The random seed. The default is 0.", min=0, max=2**53)] = (
        None
    )
    guidance: Annotated[
        float | None,
        typer.Option(
            "--guidance",
            "--guidance-scale",
            help="The guidance scale (CFG). The default is the model's own.",
            rich_help_panel="Model",
        ),
    ] = None
    true_cfg_scale: Annotated[
        float | None, _model("The scale of true classifier-free guidance, for Flux and Qwen-Image.")
    ] = None
    width: Annotated[int | None, _model("The image's width in pixels.", min=8, max=MAX_SIDE)] = None
    height: Annotated[int | None, _model("The image's height in pixels.", min=8, max=MAX_SIDE)] = (
        None
    )
    device: Annotated[
        str | None,
        _model("The device, such as cpu or cuda:1. The default is the GPU, if there is one."),
    ] = None
    plugin: Annotated[
        list[Path] | None,
        _model(
            "A Python file that registers methods, signals or families.",
            exists=True,
            dir_okay=False,
        ),
    ] = None
    image: Annotated[Any, _model("A picture to start from, or to edit.", **_PATH)] = None
    mask: Annotated[
        Any, _model("A picture that is white where --image is to be inpainted.", **_PATH)
    ] = None
    strength: Annotated[
        float | None, _model("How far --image may be changed, from 0 to 1.", min=0, max=1)
    ] = None
    argument: Annotated[
        list[str] | None,
        _model("Another argument of the pipeline's call, as NAME=JSON. May be repeated."),
    ] = None


@dataclass
class ParaphraseOptions:
    paraphrases: Annotated[
        Any, _paraphrases("A file of paraphrases, to use in place of a language model.", **_PATH)
    ] = None
    llm: Annotated[
        str | None,
        _paraphrases(
            "The language model that paraphrases. It runs here, unless you give --llm-url."
        ),
    ] = None
    llm_url: Annotated[
        str | None, _paraphrases("An OpenAI-compatible server. Flagged prompts are sent to it.")
    ] = None
    llm_timeout: Annotated[float, _paraphrases("How many seconds to wait for that server.")] = 30.0
    llm_instruction: Annotated[
        str | None, _paraphrases("Your own instruction to the language model.")
    ] = None
    llm_options: Annotated[
        Any,
        _paraphrases("Further fields of the request to that server, as a JSON object.", **_TEXT),
    ] = None
    keep: Annotated[
        list[str] | None, _paraphrases("A word that is never dropped or reworded. May be repeated.")
    ] = None
    llm_device: Annotated[
        str | None,
        _paraphrases(
            "The device of a local language model. By default, it borrows the image model's."
        ),
    ] = field(default=None, repr=False)


@dataclass
class DescriptorOptions:
    descriptor: Annotated[
        str | None,
        _descriptor(
            "How pictures are compared: aligned, sscd_disc_mixup, sscd_disc_large, "
            "dinov2 or backdrop."
        ),
    ] = None
    descriptor_weights: Annotated[
        str | None,
        _descriptor("The descriptor's weights: a local SSCD file, or another DINOv2 model."),
    ] = None
    copy_threshold: Annotated[
        float | None, _descriptor("The similarity above which an image is a copy.")
    ] = None


@dataclass
class GuardOptions:
    """Its repr is part of the key that `generate` resumes by."""

    method: Annotated[
        str | None,
        _guard(
            "The guard's method, such as auto, watch, prss, spell or none. The default is auto."
        ),
    ] = None
    signal: Annotated[str, _guard("The first-step signal: magnitude, masked or anisotropy.")] = (
        "magnitude"
    )
    references: ReferenceFolder = None
    false_alarms: Annotated[
        float | None,
        _guard("The share of ordinary images to flag. The default is the calibrated one."),
    ] = field(default=None, repr=False)
    observe: Annotated[
        bool,
        typer.Option(
            "--observe",
            help="Deliver every image unchanged, copies included, and record what the guard "
            "would have done.",
            rich_help_panel="Guard",
        ),
    ] = field(default=False, repr=False)


def _switch(name: str, text: str) -> object:
    return typer.Option(name, help=text)


@dataclass
class ServeOptions:
    host: Annotated[
        str,
        typer.Option(
            help="The address to listen on. Any but loopback needs PRSS_API_KEY to be set."
        ),
    ] = "127.0.0.1"
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port to listen on. 0 takes a free one.")
    ] = 8000
    queue: Annotated[
        int, typer.Option(min=1, max=1024, help="How many requests may wait at once.")
    ] = 32
    return_unresolved: Annotated[
        bool,
        _switch(
            "--return-unresolved", "Deliver unresolved images, marked as such. They may be copies."
        ),
    ] = False
    compare: Annotated[
        bool, _switch("--compare", "Also hand out the unguarded image, even if it is a copy.")
    ] = False
    brief: Annotated[
        bool | None,
        _switch(
            "--brief/--detailed",
            "A brief reply has the image's status. A detailed one adds scores, limits and the "
            "references' names. The default is brief, unless you give --compare.",
        ),
    ] = None
    log: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="The file that gets a JSON line for every image."),
    ] = None
    log_prompts: Annotated[bool, _switch("--log-prompts", "Also put the prompts in the log.")] = (
        False
    )
    allowed: Annotated[
        Path | None,
        typer.Option(
            dir_okay=False,
            help="The file that keeps the prompts and keys that were allowed on appeal.",
        ),
    ] = None
    lora_folder: Annotated[
        Path | None, typer.Option(help="A folder of LoRAs that a request may ask for by name.")
    ] = None
    batch: Annotated[
        int,
        typer.Option(
            min=1,
            max=256,
            help="Draw up to this many waiting images together. A seed's image may then "
            "differ in its last bits.",
        ),
    ] = 1
    replicas: Annotated[
        int | None,
        typer.Option(min=1, max=256, help="Run this many replicas on Ray Serve, with a GPU each."),
    ] = None
    public_url: Annotated[
        str | None,
        typer.Option(
            help="The address at which clients reach the server. It is used in links to images."
        ),
    ] = None
