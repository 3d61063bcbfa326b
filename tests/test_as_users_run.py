"""A setting takes effect or is refused, and models load from the files that people download."""

import subprocess
import sys

import gguf
import pytest
import torch
from checkpoints import save_single_file
from commands import refusal
from families import PROMPTED, family
from safetensors.torch import load_file, save_file
from served import post, serving
from tiny import PROMPT, WHOLE, relative_error, rng

import prss
from prss import preflight, testbed
from prss.copies.descriptors import PRESETS
from prss.hosts.diffusers.codec import Codec
from prss.hosts.diffusers.pipeline import Pipeline
from prss.methods import BY_REFERENCES, METHODS, SIGNALS
from prss.runtime.pretrained import DTYPES
from prss.workflows.model import Model

SCALES = "guidance_scale", "true_cfg_scale", "negative_prompt"


def drawn(model, **changes):
    return model.pipe(**model.call([PROMPT], [0], **changes)).images


@pytest.mark.sampled
@pytest.mark.parametrize("name", PROMPTED)
def test_guidance_and_a_negative_prompt_change_the_picture_or_are_refused(name):
    pipe, arguments = family(name)
    arguments = {k: v for k, v in arguments.items() if k not in SCALES} | {"num_inference_steps": 2}
    model = Model(pipe, pipeline_arguments=arguments)
    usual = drawn(model)
    for setting in ({"guidance_scale": 2.5}, {"negative_prompt": "a boat"}):
        taken = setting.keys() <= model.host.pipeline.parameters.keys()
        has_effect = taken and not torch.equal(drawn(model, **setting), usual)
        assert has_effect != bool(model.without_effect(arguments | setting)), setting


def test_qwen_image_is_guided_as_its_makers_run_it():
    pipe, arguments = family("qwen")
    plain = {k: v for k, v in arguments.items() if k not in SCALES}
    for guidance, scale in [(None, 4.0), (2.5, 2.5)]:
        expected = pipe(PROMPT, generator=rng(), **arguments | {"true_cfg_scale": scale}).images
        assert torch.equal(
            drawn(Model(pipe, guidance=guidance, pipeline_arguments=plain)), expected
        )


def test_the_server_guides_qwen_image_by_cfg_scale(folder):
    pipe, arguments = family("qwen")
    plain = {k: v for k, v in arguments.items() if k not in (*SCALES, "output_type")}
    model = Model(pipe, pipeline_arguments=plain)
    guard = prss.Guard(pipe, prss.Thresholds(1e9), lambda _: [], "none")
    with serving(model, guard=guard) as address:
        replies = [
            post(address, PROMPT, seed=0, **x).json()
            for x in ({}, {"cfg_scale": 9}, {"true_cfg_scale": 9})
        ]
    usual, first, second = (reply["data"][0]["b64_json"] for reply in replies)
    assert usual != first == second


def test_guidance_for_a_model_that_has_none_is_refused(tmp_path):
    usual = "generate", "a", "--model", "testbed-flow", "--out", tmp_path
    assert "guidance_scale would have no effect" in refusal(*usual, "--guidance", 3.5)
    assert "higher true_cfg_scale" in refusal(*usual, "--negative-prompt", "blurry")
    assert "no prediction type" in refusal(*usual, "--prediction-type", "epsilon")
    model = Model("testbed-flow")
    with serving(model, guard=prss.Guard(model.pipe, testbed.load_flow_thresholds())) as address:
        assert post(address, "a", cfg_scale=3.5).json()["error"]["param"] == "guidance_scale"


@pytest.mark.parametrize(
    ("file", "options", "kind", "first"),
    [
        ("sdxl_lightning_4step", {"steps": 4}, "EulerDiscreteScheduler", 999),
        ("lcm-lora", {"steps": 4}, "LCMScheduler", 999),
        ("lightning-bolts", {"steps": 20}, "DDIMScheduler", 951),
        ("any", {"steps": 4, "scheduler": "ddim-trailing"}, "DDIMScheduler", 999),
    ],
)
def test_a_speed_lora_gets_its_scheduler(tmp_path, file, options, kind, first):
    (path := tmp_path / f"{file}.safetensors").symlink_to(
        testbed.LORA / "checkpoints/bag-100.safetensors"
    )
    model = Model("testbed", lora=[f"{path}:1"], **options)
    assert (type(model.pipe.scheduler).__name__, model.conditions.first_timestep) == (kind, first)


def as_comfyui_has_it(transformer):
    """Z-Image's file, with its attention fused."""
    own, tensors = transformer.state_dict(), {}
    renamed = {"all_final_layer.2-1": "final_layer", "all_x_embedder.2-1": "x_embedder"}
    renamed |= {"to_out.0": "out", "norm_q": "q_norm", "norm_k": "k_norm", "to_q": "qkv"}
    for name, weight in own.items():
        if ".to_q." in name:
            weight = torch.cat([own[name.replace("to_q", f"to_{x}")] for x in "qkv"])
        for ours, theirs in renamed.items():
            name = name.replace(ours, theirs)
        if ".to_k." not in name and ".to_v." not in name:
            tensors[name] = weight.contiguous()
    return tensors


def save_gguf(tensors, path):
    writer, kind = gguf.GGUFWriter(path, "lumina2"), gguf.GGMLQuantizationType.Q8_0
    for name, weight in tensors.items():
        if weight.ndim == 2 and weight.shape[1] % 32 == 0 and "token" not in name:
            writer.add_tensor(name, gguf.quantize(weight.numpy(), kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, weight.numpy())
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("suffix", ["safetensors", "gguf"])
def test_a_transformer_only_file_with_the_other_parts_from_a_folder_or_their_own_files(
    tmp_path, suffix
):
    pipe, arguments = family("z-image-turbo")
    pipe.save_pretrained(base := tmp_path / "base")
    (base / "transformer/diffusion_pytorch_model.safetensors").unlink()
    save = save_gguf if suffix == "gguf" else save_file
    save(as_comfyui_has_it(pipe.transformer), file := tmp_path / f"z.{suffix}")
    arguments |= {"output_type": "pt"}
    expected, given = (
        pipe(PROMPT, generator=rng(), **arguments).images,
        {"model_config": str(base), "pipeline_arguments": arguments},
    )
    tolerance = 0.02 if suffix == "gguf" else 1e-5
    assert relative_error(drawn(Model(file, **given)), expected) < tolerance

    encoder = (base / "text_encoder/model.safetensors").rename(tmp_path / "qwen_3_4b.safetensors")
    vae = (base / "vae/diffusion_pytorch_model.safetensors").rename(tmp_path / "ae.safetensors")
    layer = "noise_refiner.0.attention.qkv"
    width = pipe.transformer.config.dim
    halves = {"lora_A": torch.ones(1, width), "lora_B": torch.ones(3 * width, 1)}
    save_file(
        {f"diffusion_model.{layer}.{k}.weight": v for k, v in halves.items()},
        lora := tmp_path / "lora.safetensors",
    )
    model = Model(file, text_encoder=[encoder], vae=vae, **given)
    assert relative_error(drawn(model), expected) < tolerance
    assert relative_error(drawn(model.with_loras([str(lora)])), expected) > tolerance
    with pytest.raises(prss.InputError, match="none of the text encoders"):
        drawn(Model(file, text_encoder=[vae], vae=vae, **given))


def test_a_unet_only_file_and_one_that_lacks_a_layer(whole_pipe, tmp_path):
    save_single_file(whole_pipe, whole := tmp_path / "whole.safetensors")
    tensors = {k: v for k, v in load_file(whole).items() if k.startswith("model.")}
    save_file(tensors, path := tmp_path / "unet.safetensors")
    given = {"model_config": str(WHOLE), "steps": 2}
    assert drawn(Model(path, **given)) == drawn(Model(whole, **given))
    save_file({k: v for k, v in tensors.items() if "middle_block.1.proj_in" not in k}, path)
    with pytest.raises(prss.PrssError):
        drawn(Model(path, **given))


@torch.no_grad()
def test_a_vae_that_overflows_in_fp16_is_upcast_and_put_back(pipe):
    for part in (pipe.vae.encoder, pipe.vae.decoder):
        part.conv_in.weight.data.mul_(6e4 / part.conv_in.weight.abs().max())
    pipe.vae.half()
    codec, latents = (
        Codec.of(Pipeline.of(pipe), (32, 32)),
        3 * torch.randn(1, 4, 16, 16, generator=rng()),
    )
    assert codec.decode(latents) and pipe.vae.dtype == torch.float16
    pipe.vae.register_to_config(force_upcast=False)
    assert codec.decode(latents) is None


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("generate a --model testbed --method wacth", "no method 'wacth'"),
        ("evaluate --model testbed --out x --methods prss,wacth", "no method 'wacth'"),
        ("serve --model testbed --thresholds none.json", "'none.json'"),
        ("audit none --model testbed", "'none'"),
        ("generate a --model testbed --lora none.safetensors:0.5", "'none.safetensors'"),
    ],
)
def test_a_slip_is_named_before_torch_is_imported(words, cause, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "prss", *words.split()]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    assert cause in said and " torch\n" not in said


def test_the_names_that_are_checked_early_are_the_registered_ones():
    registered = {"method": METHODS | BY_REFERENCES, "signal": SIGNALS, "descriptor": PRESETS}
    for option, names in (registered | {"dtype": DTYPES}).items():
        assert set((preflight.REGISTERED | preflight.CHOICES)[option]) == set(names)
