"""Every tensor of a LoRA's file is applied, as its own arithmetic says, or the file is refused."""

import copy
import json
import re

import pytest
import torch
from checkpoints import UNET
from commands import refusal
from diffusers.loaders import single_file_utils as converters
from families import family
from peft import LoraConfig, get_peft_model_state_dict
from safetensors.torch import load_file, save_file
from servers import hub_stub, use_hub
from tiny import PROMPT, denoiser_of, relative_error, rng
from torch import nn

import prss
from prss import testbed
from prss.core.conditions import Lora
from prss.datasets.lora_files import recorded_words
from prss.hosts.diffusers.lora.cache import LoraCache
from prss.hosts.diffusers.lora.loading import LoadedLoras
from prss.hosts.diffusers.lora.names import Names
from prss.hosts.diffusers.pipeline import Pipeline
from prss.workflows.model import Model

BAG = testbed.LORA / "checkpoints/bag-600.safetensors"
ATTENTION = "mid_block.attentions.0.transformer_blocks.0.attn2.to_v"
LAYERS = [ATTENTION, "down_blocks.0.resnets.0.conv1", "down_blocks.0.downsamplers.0.conv"]


@pytest.fixture
def saved(tmp_path):
    def save(tensors, name="lora.safetensors", metadata=None):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        save_file({k: v.contiguous().clone() for k, v in tensors.items()}, path, metadata)
        return path

    torch.manual_seed(0)
    return save


def drawn(pipe, arguments=None, prompt=PROMPT):
    usual = {"num_inference_steps": 2, "output_type": "latent"}
    return pipe(prompt=prompt, generator=rng(), **(arguments or {}) | usual).images


def assert_changes(pipe, path, changes, arguments=None, strength=0.7):
    """`changes` has what the file adds to each weight. The oracle merges them."""
    before, merged = drawn(pipe, arguments), copy.deepcopy(pipe)
    for name, change in changes.items():
        part, _, name = name.partition(".")
        getattr(merged, part).get_parameter(name).data += strength * change
    expected = drawn(merged, arguments)
    LoadedLoras.of(pipe).replace([f"{path}:{strength}"])
    assert (drawn(pipe, arguments) - expected).norm() < 0.01 * (before - expected).norm()
    LoadedLoras.of(pipe).replace([])
    assert torch.equal(drawn(pipe, arguments), before)


def low_rank(shape, rank=2):
    down, up = 0.3 * torch.randn(rank, *shape[1:]), 0.3 * torch.randn(shape[0], rank)
    change = (up @ down.flatten(1)).reshape(shape)
    return down, up.reshape(*up.shape, *[1] * (len(shape) - 2)), change


def plain(weight):
    down, up, change = low_rank(weight.shape)
    return {
        "lora_down.weight": down,
        "lora_up.weight": up,
        "alpha": torch.tensor(3.0),
    }, 1.5 * change


def tucker(weight):
    if weight.ndim == 2:
        return plain(weight)
    outputs, inputs, *kernel = weight.shape
    up, mid, down = (0.4 * torch.randn(x) for x in [(outputs, 2), (2, 2, *kernel), (2, inputs)])
    tensors = {"lora_up": up[..., None, None], "lora_mid": mid, "lora_down": down[..., None, None]}
    return {f"{k}.weight": v for k, v in tensors.items()}, torch.einsum(
        "oa,abhw,bi->oihw", up, mid, down
    )


def dora(axis, name="dora_scale"):
    def make(weight):
        tensors, change = plain(weight)
        over = [x for x in range(weight.ndim) if x != axis]
        norms = (weight + change).square().sum(over, keepdim=True).sqrt()
        magnitudes = norms * (0.5 + torch.rand(norms.shape))
        stored = magnitudes.flatten() if name == "magnitude" else magnitudes
        return tensors | {name: stored}, magnitudes * (weight + change) / norms - weight

    return make


def loha(weight):
    pairs = [(torch.randn(len(weight), 2), 0.2 * torch.randn(2, weight[0].numel())) for _ in "12"]
    tensors = {
        f"hada_w{n}_{x}": y
        for n, pair in enumerate(pairs, 1)
        for x, y in zip("ab", pair, strict=True)
    }
    change = (pairs[0][0] @ pairs[0][1]) * (pairs[1][0] @ pairs[1][1])
    return tensors | {"alpha": torch.tensor(1.0)}, change.reshape(weight.shape) / 2


def lokr(weight):
    """Whole factors ignore alpha."""
    first = torch.randn(2, 2)
    second = 0.1 * torch.randn(len(weight) // 2, weight.shape[1] // 2, *weight.shape[2:])
    change = torch.kron(first.reshape(2, 2, *[1] * (weight.ndim - 2)), second)
    return {"lokr_w1": first, "lokr_w2": second, "alpha": torch.tensor(1e9)}, change


def difference(weight):
    return {"diff": (change := 0.2 * torch.randn_like(weight))}, change


KINDS = {"plain": plain, "tucker": tucker, "loha": loha, "lokr": lokr, "diff": difference}
KINDS |= {"dora": dora(0), "dora by input": dora(1), "ai-toolkit's dora": dora(0, "magnitude")}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_change_on_linear_layers_and_convolutions(pipe, saved, kind):
    tensors, changes = {}, {}
    for layer in LAYERS:
        own, changes[f"unet.{layer}.weight"] = KINDS[kind](
            pipe.unet.get_submodule(layer).weight.data
        )
        tensors |= {f"lora_unet_{layer.replace('.', '_')}.{k}": v for k, v in own.items()}
    assert_changes(pipe, saved(tensors), changes)


def test_comfyuis_extracted_differences_of_norms_and_biases(pipe, saved):
    names = {"out.0.diff": "conv_norm_out.weight", "out.0.diff_b": "conv_norm_out.bias"}
    names |= {"time_embed.0.diff_b": "time_embedding.linear_1.bias"}
    changes = {f"unet.{x}": torch.randn_like(pipe.unet.get_parameter(x)) for x in names.values()}
    tensors = {f"diffusion_model.{k}": changes[f"unet.{v}"] for k, v in names.items()}
    assert_changes(pipe, saved(tensors), changes)


FC1, T5 = "text_model.encoder.layers.0.mlp.fc1", "encoder.block.0.layer.0.SelfAttention.v"
VALUES, QWEN = "transformer_blocks.0.attn.to_v", "language_model.layers.0.mlp.up_proj"


def kohya(prefix, layer):
    return f"lora_{prefix}_{layer.replace('.', '_')}.lora_{{0}}.weight"


def peft(prefix, layer):
    return f"{prefix}{layer}.lora_{{1}}.weight"


@pytest.mark.parametrize(
    ("name", "spelt", "layer"),
    [
        ("sd1", f"unet.{ATTENTION}.lora_{{0}}.weight", f"unet.{ATTENTION}"),
        ("sd1", f"base_model.model.{ATTENTION}.lora_{{1}}.default.weight", f"unet.{ATTENTION}"),
        (
            "sd1",
            f"{ATTENTION[:-4]}processor.to_out_lora.{{0}}.weight",
            f"unet.{ATTENTION[:-1]}out.0",
        ),
        ("sd1", kohya("te", FC1), "text_encoder.mlp.fc1"),
        ("sdxl", kohya("te2", FC1), f"text_encoder_2.{FC1}"),
        ("sd3", peft("text_encoders.clip_g.transformer.", FC1), f"text_encoder_2.{FC1}"),
        ("flux", kohya("te3", T5), f"text_encoder_2.{T5}"),
        ("flux", kohya("te2", T5), f"text_encoder_2.{T5}"),
        ("flux", peft("t5.", T5), f"text_encoder_2.{T5}"),
        ("flux", kohya("transformer", VALUES), f"transformer.{VALUES}"),
        ("flux", "double_blocks.0.processor.proj_lora1.{0}.weight", "transformer.attn.to_out.0"),
        ("flux2", kohya("unet", "single_blocks.0.linear1"), "transformer.to_qkv_mlp_proj"),
        ("chroma", kohya("te1", T5), f"text_encoder.{T5}"),
        ("qwen", kohya("unet", VALUES), f"transformer.{VALUES}"),
        ("qwen", peft("", VALUES), f"transformer.{VALUES}"),
        ("qwen", kohya("te_model", QWEN), f"text_encoder.{QWEN}"),
        (
            "z-image",
            peft("diffusion_model.", "noise_refiner.0.attention.out"),
            "transformer.to_out.0",
        ),
        (
            "lumina",
            kohya("unet", "noise_refiner.0.feed_forward.w2"),
            "transformer.feed_forward.linear_2",
        ),
        ("pixart", kohya("unet", "blocks.0.mlp.fc2"), "transformer.ff.net.2"),
        ("sana", peft("transformer.", "transformer_blocks.0.attn2.to_v"), "transformer.attn2.to_v"),
    ],
)
def test_each_trainers_names(saved, name, spelt, layer):
    (pipe, arguments), (part, _, end) = family(name), layer.partition(".")
    path, module = next(x for x in getattr(pipe, part).named_modules() if x[0].endswith(end))
    down, up, change = low_rank(module.weight.shape)
    tensors = {spelt.format("down", "A"): down, spelt.format("up", "B"): up}
    assert_changes(pipe, saved(tensors), {f"{part}.{path}.weight": change}, arguments)


@pytest.mark.parametrize(
    "name",
    ["sdxl", "sd3", "flux", "flux2", "chroma", "qwen", "z-image", "lumina", "pixart", "sana"],
)
def test_a_lora_of_every_layer_of_every_part(saved, name):
    (pipe, arguments), tensors, changes = family(name), {}, {}
    for part, model in pipe.components.items():
        for path, layer in model.named_modules() if isinstance(model, nn.Module) else ():
            is_plain = isinstance(layer, nn.Linear | nn.Conv2d) and getattr(layer, "groups", 1) == 1
            if is_plain and part != "vae" and path != "lm_head":
                down, up, change = low_rank(layer.weight.shape)
                tensors |= {
                    f"{part}.{path}.lora_A.weight": down,
                    f"{part}.{path}.lora_B.weight": up,
                }
                changes[f"{part}.{path}.weight"] = change
    assert_changes(pipe, saved(tensors), changes, arguments, 0.1)


def test_a_fused_layers_dora_is_normalised_whole_and_shift_and_scale_change_places(saved):
    pipe, arguments = family("flux")
    parts = [
        f"single_transformer_blocks.0.{x}"
        for x in ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp")
    ]
    weights = [pipe.transformer.get_submodule(x).weight.data for x in parts]
    own, change = dora(1)(torch.cat(weights))
    tensors = {f"lora_unet_single_blocks_0_linear1.{k}": v for k, v in own.items()}
    split = zip(parts, change.split([len(x) for x in weights]), strict=True)
    changes = {f"transformer.{x}.weight": rows for x, rows in split}
    own, change = plain(pipe.transformer.norm_out.linear.weight)
    tensors |= {f"lora_unet_final_layer_adaLN_modulation_1.{k}": v for k, v in own.items()}
    changes["transformer.norm_out.linear.weight"] = torch.cat(change.chunk(2)[::-1])
    assert_changes(pipe, saved(tensors), changes, arguments)


def test_a_unets_original_names_are_those_of_its_checkpoint(whole_pipe):
    names = Names(Pipeline.of(whole_pipe))
    for path, layer in whole_pipe.unet.named_modules():
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.GroupNorm):
            original = path
            for pattern, replacement in UNET:
                original = re.sub(pattern, replacement, original)
            assert names.target(f"diffusion_model.{original}").paths == (path,)


class Asked(dict):
    """A checkpoint whose every tensor is made when a converter asks for it."""

    def __init__(self, blocks):
        super().__init__({name: torch.zeros(1) for name in blocks})
        self.names = []

    def pop(self, name, *default):
        self.names.append(name)
        # Flux's converter splits a single block's at its real sizes. Each row says where it was.
        rows = torch.arange(21504 if "linear1" in name else 6)
        return (len(self.names) - 1) * 10**5 + rows


@pytest.mark.parametrize(
    ("name", "convert", "blocks"),
    [
        (
            "flux",
            converters.convert_flux_transformer_checkpoint_to_diffusers,
            ["double_blocks.0.a", "single_blocks.0.a", "guidance_in"],
        ),
        (
            "sd3",
            converters.convert_sd3_transformer_checkpoint_to_diffusers,
            ["joint_blocks.1.a", "context_embedder.weight"],
        ),
    ],
)
def test_original_names_agree_with_diffusers_converter_of_checkpoints(name, convert, blocks):
    pipe, checkpoint = family(name)[0], Asked(blocks)
    names, checked = Names(Pipeline.of(pipe)), 0
    for path, rows in convert(checkpoint).items():
        if path.endswith(".weight") and path in denoiser_of(pipe).state_dict():
            source, first = divmod(int(rows[0]), 10**5)
            target = names.target(checkpoint.names[source].rpartition(".")[0])
            place = target.paths.index(path.removesuffix(".weight"))
            width = 3072 if len(target.paths) == 4 else len(rows)
            assert first == (3 if target.swapped else place * width), path
            checked += 1
    assert checked > 15


@pytest.mark.parametrize("settings", [{}, {"use_dora": True}, {"use_rslora": True}])
def test_what_diffusers_saves_draws_what_peft_drew(pipe, tmp_path, settings):
    trained, targets = copy.deepcopy(pipe), ["to_v", "conv1"]
    config = LoraConfig(
        r=2, lora_alpha=5, target_modules=targets, alpha_pattern={"conv1": 1}, **settings
    )
    trained.unet.add_adapter(config)
    for name, weight in trained.unet.named_parameters():
        weight.data += 0.1 * torch.randn(weight.shape, generator=rng()) * ("lora_" in name)
    weights = get_peft_model_state_dict(trained.unet)
    pipe.save_lora_weights(tmp_path, weights, unet_lora_adapter_metadata=config.to_dict())
    LoadedLoras.of(pipe).replace([str(tmp_path)])
    assert relative_error(drawn(pipe), drawn(trained)) < 1e-4


def test_a_pickle_a_folder_with_pefts_settings_and_a_hub_id(tmp_path, saved, monkeypatch):
    stock = testbed.load_pipeline()
    stock.load_lora_weights(BAG)
    torch.save(load_file(BAG), tmp_path / "bag.pt")
    folder = saved(
        {k: v / 2 if "lora_B" in k else v for k, v in load_file(BAG).items()},
        "peft/adapter_model.safetensors",
    ).parent
    (folder / "adapter_config.json").write_text(json.dumps({"lora_alpha": 16}))
    with hub_stub({("us/bag", "main"): folder}) as address:
        use_hub(monkeypatch, address, tmp_path / "cache")
        for source in (tmp_path / "bag.pt", folder, "us/bag"):
            loaded = Model("testbed", lora=[str(source)]).pipe
            assert relative_error(drawn(loaded), drawn(stock)) < 1e-3


def bag(**changes):
    return load_file(BAG) | changes


FIRST = min(load_file(BAG))
LAYER = FIRST.partition(".lora_")[0]


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        (
            {k if LAYER in k else k.replace("unet.", "unet.other."): v for k, v in bag().items()},
            "55 of its 56 layers",
        ),
        (bag(**{f"{LAYER}.oft_blocks": torch.ones(2)}), "is an OFT: 1 of its 113"),
        (bag(**{f"{LAYER}.gate": torch.ones(2)}), f"such as {LAYER}.gate"),
        ({"clip_l": torch.ones(1, 8)}, "is an embedding"),
        (bag(**{FIRST: torch.ones(8, 3)}), "by 3 in the file"),
        (bag(**{FIRST: bag()[FIRST] * torch.nan}), "NaN"),
        ({k: v for k, v in bag().items() if k != FIRST}, "make no whole change"),
        (bag(**{"bundle_emb.mybag.clip_l_out": torch.ones(1, 64)}), "embedding mybag"),
        (bag(**{"bundle_emb.mybag.clip_l": torch.ones(1, 5)}), "embedding mybag"),
    ],
)
def test_what_was_not_understood_is_named(saved, tmp_path, tensors, cause):
    usual = "--model", "testbed", "--lora", saved(tensors), "--out", tmp_path / "out"
    assert cause in refusal("generate", "a", *usual)
    assert cause in refusal("audit", testbed.LORA / "pictures", *usual, "--images", 1)


def test_an_unknown_tensor_is_refused_before_the_model_loads(saved):
    with pytest.raises(prss.UnsupportedError, match="OFT"):
        Model("testbed", lora=[str(saved({"a.oft_blocks": torch.ones(2)}))])


@pytest.mark.parametrize(
    ("file", "key", "word"),
    [
        ("lora.safetensors", "bundle_emb.mybag.clip_l", "mybag"),
        ("lora_emb.safetensors", "clip_l", "<s0><s1>"),
        ("lora_embeddings/mybag.safetensors", "emb_params", "mybag"),
    ],
)
def test_an_embedding_is_on_exactly_while_its_lora_is(saved, file, key, word):
    pipe = testbed.load_pipeline()
    before, ids = drawn(pipe, prompt=word), pipe.tokenizer("red dress").input_ids[1:-1]
    vectors = {key: pipe.text_encoder.get_input_embeddings().weight.data[ids]}
    path = saved(bag())
    saved((bag() if "bundle" in key else {}) | vectors, file)
    (cache := LoraCache(pipe, {})).activate([Lora(str(path))])
    assert torch.equal(drawn(pipe, prompt=word), drawn(pipe, prompt="red dress"))
    assert recorded_words(path).declared == [word]
    cache.activate([])
    assert torch.equal(drawn(pipe, prompt=word), before)


def test_ai_toolkits_embedding_gets_its_word_from_the_file_beside_it(saved):
    pipe = testbed.load_pipeline()
    ids = pipe.tokenizer("red dress").input_ids[1:-1]
    vectors = {"emb_params": pipe.text_encoder.get_input_embeddings().weight.data[ids]}
    path = saved(bag() | vectors, "mine_LoRA_000000250.safetensors")
    saved({"emb_params": torch.ones(2, 64)}, "mybag_000000500.safetensors")
    with pytest.raises(prss.UnsupportedError, match="not its word"):
        LoadedLoras.of(pipe).replace([str(path)])
    saved(vectors, "mybag_000000250.safetensors")
    LoadedLoras.of(pipe).replace([str(path)])
    assert torch.equal(drawn(pipe, prompt="mybag"), drawn(pipe, prompt="red dress"))


def test_a_lora_that_takes_anothers_place_has_its_own_alpha(saved):
    alphas = [
        {f"{k.partition('.lora_')[0]}.alpha": torch.tensor(x) for k in bag()} for x in (2.0, 8.0)
    ]
    first, second = (saved(bag(**x), f"{at}.safetensors") for at, x in enumerate(alphas))
    (stock := testbed.load_pipeline()).load_lora_weights(BAG)
    served, audited = testbed.load_pipeline(), Model("testbed", lora=[str(first)])
    cache = LoraCache(served, {})
    for path in (first, second):
        cache.activate([Lora(str(path))])
    for pipe in (served, audited.with_loras([str(second)]).pipe):
        assert relative_error(drawn(pipe), drawn(stock)) < 1e-5


def test_a_lora_that_was_hot_swapped_in_diffusers_keeps_its_scale_under_the_guard(saved):
    half = {
        "unet.r": 8,
        "unet.lora_alpha": 4,
        "unet.target_modules": ["to_q", "to_k", "to_v", "to_out.0"],
    }
    (pipe := testbed.load_pipeline()).enable_lora_hotswap(target_rank=8)
    pipe.load_lora_weights(bag(), adapter_name="only")
    pipe.load_lora_weights(
        saved(bag(), metadata={"lora_adapter_metadata": json.dumps(half)}),
        adapter_name="only",
        hotswap=True,
    )
    before = drawn(pipe)
    guard = prss.Guard(pipe, testbed.load_thresholds(), lambda _: [], on_unresolved="ignore")
    for scale in (0, 0.5, 1):
        guard("a photo of sks bag", num_inference_steps=3, cross_attention_kwargs={"scale": scale})
        assert torch.equal(drawn(pipe), before)


@pytest.mark.parametrize("offload", ["model", "group"])
def test_a_lora_loads_into_an_offloaded_model(offload):
    expected = drawn(Model("testbed", lora=[str(BAG)]).pipe)
    assert torch.equal(
        drawn(Model("testbed", offload=offload).with_loras([str(BAG)]).pipe), expected
    )
