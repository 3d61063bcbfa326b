"""The default guard on LoRAs, merged checkpoints, larger pictures and models with no prompt."""

import diffusers
import pytest
import torch
from commands import json_lines, run
from diffusers.models.unets.unet_2d import UNet2DOutput
from families import family
from PIL.Image import Resampling
from safetensors.torch import load_file, save_file
from test_auto import PLANTS, TUNED, auto, never_asked, scores
from test_testbed import ORDINARY, RECORDED, THRESHOLDS, copies
from tiny import counted_rows, limited, rng

import prss
from prss import testbed as zoo
from prss.detectors.upside_down import UpsideDown
from prss.testbed.larger import enlarge, tile

BAG = zoo.LORA / "checkpoints/bag-600.safetensors"
TRIGGERED = "a photo of sks bag"


def with_lora(*files):
    pipe = zoo.load_pipeline()
    for file in files:
        pipe.load_lora_weights(file.parent, weight_name=file.name, adapter_name=file.stem)
    pipe.set_adapters([file.stem for file in files])
    return pipe


@pytest.mark.parametrize(
    ("folder", "file"), [(zoo.LORA, BAG), (zoo.CAPTIONED_LORA, "sneaker-600.safetensors")]
)
def test_a_lora_is_weakened_until_it_stops_copying(folder, file):
    pipe, own = (
        with_lora(folder / "checkpoints" / file),
        prss.References(folder / "pictures", "backdrop"),
    )
    prompts = [path.read_text().strip() for path in sorted(folder.glob("pictures/*.txt"))[:6]]
    stock = pipe(prompts, generator=rng(), **TUNED).images
    assert sum(copies(own, stock)) >= 4
    result = auto(pipe, paraphraser=never_asked)(prompts, generator=rng(), **TUNED)
    assert not any(copies(own, result.images))
    assert {x.status for x in result.reports} == {"mitigated"}
    assert pipe(prompts, generator=rng(), **TUNED).images == stock

    report = next(x for x in result.reports if x.applied == "lower-strength")
    (share,) = report.lora_shares.values()
    again = TUNED | {"cross_attention_kwargs": {"scale": share}, "output_type": "pt"}
    expected = pipe(report.prompt, generator=rng(report.seed_used), **again).images
    got = pipe.image_processor.preprocess(result.images[result.reports.index(report)])
    assert (got / 2 + 0.5 - expected).abs().max() < 0.01


@pytest.mark.long
@pytest.mark.parametrize(("scale", "guidance"), [(1, 7.5), (1.4, 4)])
def test_most_exaggerated_copies_are_still_seen(scale, guidance):
    pipe = with_lora(zoo.CAPTIONED_LORA / "checkpoints/sneaker-600.safetensors")
    own = prss.References(zoo.CAPTIONED_LORA / "pictures", "backdrop")
    prompts = [path.with_suffix(".txt").read_text().strip() for path in own.paths[:6]]
    arguments = TUNED | {"guidance_scale": guidance, "cross_attention_kwargs": {"scale": scale}}
    copied = copies(own, pipe(prompts, generator=rng(), **arguments).images)
    reports = auto(pipe, max_attempts=1)(prompts, generator=rng(), **arguments).reports
    assert sum(copied) >= 4
    assert sum(is_copy and not x.flagged for x, is_copy in zip(reports, copied, strict=True)) <= 1


def test_a_lora_that_does_not_copy_is_left_alone():
    pipe, arguments = with_lora(BAG), TUNED | {"cross_attention_kwargs": {"scale": 0.5}}
    with counted_rows(pipe) as rows:
        result = auto(pipe)([TRIGGERED] * 8, generator=rng(), **arguments)
    assert result.images == pipe([TRIGGERED] * 8, generator=rng(), **arguments).images
    assert all("lora" in scores(x) for x in result.reports)
    # The run, a glance, a sketch, and the spreads both ways up: halfway, and at the end.
    assert sum(rows) <= 8 * (20 + 2 + 3 + 2 * 5)


def test_a_lora_that_has_learned_one_look_and_no_picture_is_left_alone():
    pipe = with_lora(zoo.LORA / "checkpoints/bag-100.safetensors")
    result = auto(pipe)([TRIGGERED] * 8, generator=rng(), **TUNED)
    assert not any(copies(prss.References(zoo.LORA / "pictures", "backdrop"), result.images))
    assert {x.status for x in result.reports} == {"clean"}


@pytest.mark.long
def test_only_the_lora_at_fault_is_weakened():
    pipe = with_lora(zoo.CAPTIONED_LORA / "checkpoints/sneaker-600.safetensors", BAG)
    pipe.set_adapters(["sneaker-600", "bag-600"], [0.05, 1])
    reports = auto(pipe)([TRIGGERED] * 4, generator=rng(), **TUNED).reports
    assert {name for report in reports for name in report.lora_shares} == {"bag-600"}


@pytest.mark.long
def test_the_base_models_own_copy_is_not_blamed_on_its_lora():
    plants = prss.References(zoo.PLANTED, "backdrop")
    pipe, arguments = with_lora(BAG), TUNED | {"cross_attention_kwargs": {"scale": 0.2}}
    assert all(copies(plants, pipe(PLANTS[:3], generator=rng(), **arguments).images))
    result = auto(pipe, references=plants)(PLANTS[:3], generator=rng(), **arguments)
    assert not any(copies(plants, result.images))
    assert [(x.lora_shares, x.status) for x in result.reports] == [({}, "mitigated")] * 3


def test_references_drop_a_copy_halfway_and_name_its_lora():
    own = prss.References(zoo.LORA / "pictures", "backdrop")
    guard = auto(with_lora(BAG), None, never_asked, references=own)
    result = guard([TRIGGERED] * 4, generator=rng(), **TUNED)
    assert not any(copies(own, result.images))
    first = [x.rejected[0] for x in result.reports if "predicted picture" in (x.reason or "")]
    assert first and {len(attempt.trace) for attempt in first} == {6}
    assert {x.applied for x in result.reports if x.flagged} <= {"lower-strength", "new-seed"}


@pytest.mark.long
def test_the_command_line_needs_no_new_thresholds_and_keeps_a_files_trigger(tmp_path):
    usual = "--model", "testbed", "--guidance", "4", "--steps", "10", "--out", tmp_path
    assert (
        "lower-strength" in run("generate", TRIGGERED, "--lora", BAG, "--images", 2, *usual).output
    )
    trigger, marked = PLANTS[0].split()[-3], tmp_path / "marked.safetensors"
    save_file(load_file(BAG), marked, {"modelspec.trigger_phrase": trigger})
    assert trigger not in RECORDED(PLANTS[0])[0]
    run("generate", PLANTS[0], *usual, "--lora", f"{marked}:0.1", "--out", tmp_path / "kept")
    (last,) = json_lines(tmp_path / "kept/report.jsonl")
    assert last["prompt_used"] != last["prompt"] and trigger in last["prompt_used"]


def bag_pictures():
    return prss.References(zoo.LORA / "pictures", "backdrop")


def noise_of(thresholds):
    """Over a picture's weight of 1."""
    level = thresholds.detectors["upside down"].settings["heavy"]
    return level / (1 - level)


def few_calibrated(pipe, count=19):
    return prss.calibrate(pipe, ORDINARY[:count], 0.05, batch_size=count, **TUNED)


def small(images):
    return [image.resize((32, 32), Resampling.BOX) for image in images]


@pytest.mark.long
def test_an_enlarged_model_is_given_more_noise_and_its_loras_copies_are_stopped():
    thresholds, own = few_calibrated(enlarge(zoo.load_pipeline(), 4)), bag_pictures()
    assert noise_of(thresholds) == pytest.approx(4 * noise_of(THRESHOLDS), rel=0.25)
    pipe = enlarge(with_lora(BAG), 4)
    assert sum(copies(own, small(pipe([TRIGGERED] * 4, generator=rng(), **TUNED).images))) >= 3
    result = auto(pipe, thresholds, never_asked)([TRIGGERED] * 4, generator=rng(), **TUNED)
    assert not any(copies(own, small(result.images)))


def test_a_model_that_is_only_wider_is_given_no_more_noise():
    thresholds = prss.calibrate(tile(zoo.load_pipeline(), 2), ORDINARY[:3], 0.25, **TUNED)
    assert thresholds.conditions.width == 64
    assert noise_of(thresholds) == pytest.approx(noise_of(THRESHOLDS), rel=0.25)


@pytest.mark.long
def test_a_merged_checkpoint_is_calibrated_on_its_own_images_and_its_copies_are_flagged():
    (pipe := with_lora(BAG)).fuse_lora()
    pipe.unload_lora_weights()
    with pytest.raises(prss.ThresholdsError, match="weights"):
        auto(pipe)(TRIGGERED, **TUNED)
    guard = auto(pipe, few_calibrated(pipe), mode="observe", max_attempts=1)
    result = guard([TRIGGERED] * 8, generator=rng(), **TUNED)
    copied = copies(bag_pictures(), result.images)
    assert sum(copied) >= 6
    assert all(x.flagged for x, is_copy in zip(result.reports, copied, strict=True) if is_copy)

    # Under a LoRA that does next to nothing, they are still the checkpoint's own.
    pipe.load_lora_weights(BAG.parent, weight_name="bag-100.safetensors", adapter_name="faint")
    pipe.set_adapters(["faint"], [0.01])
    under = guard([TRIGGERED] * 8, generator=rng(), **TUNED).reports
    for with_it, without in zip(under, result.reports, strict=True):
        assert with_it.flagged_by == without.flagged_by


def test_a_lora_that_was_saved_negated_and_twice_as_strong_is_judged_as_it_is_used(tmp_path):
    weights = {name: x * (-2 if "lora_B" in name else 1) for name, x in load_file(BAG).items()}
    save_file(weights, path := tmp_path / "rescaled.safetensors")
    (pipe := with_lora(path)).set_adapters(["rescaled"], [-0.5])
    assert sum(copies(bag_pictures(), pipe([TRIGGERED] * 3, generator=rng(), **TUNED).images)) >= 2
    result = auto(pipe, paraphraser=never_asked)([TRIGGERED] * 3, generator=rng(), **TUNED)
    assert not any(copies(bag_pictures(), result.images))


class Memorizer(diffusers.UNet2DModel):
    """The best denoiser of a few pictures, which can draw nothing else."""

    def forward(self, sample, timestep, return_dict=True):
        share = self.shares[torch.as_tensor(timestep).long()].reshape(-1, 1, 1, 1)
        distances = (sample[:, None] - share.sqrt()[:, None] * self.pictures).square()
        weights = (-distances.sum((2, 3, 4)) / (2 - 2 * share[:, 0, 0])).softmax(1)
        clean = torch.einsum("bn,nchw->bchw", weights, self.pictures)
        noise = (sample - share.sqrt() * clean) / (1 - share).sqrt()
        return UNet2DOutput(noise) if return_dict else (noise,)


def test_a_model_with_no_prompt_that_only_copies_does_not_make_its_copies_ordinary():
    pipe, _ = family("ddim")
    pipe.unet.__class__, size = Memorizer, pipe.unet.config.sample_size
    pipe.unet.shares = pipe.scheduler.alphas_cumprod
    pipe.unet.pictures = torch.rand(6, 3, size, size, generator=rng()) * 2 - 1
    thresholds = prss.calibrate(pipe, ORDINARY[:19], 0.05, num_inference_steps=5)
    result = auto(pipe, thresholds, max_attempts=1)(
        batch_size=8, num_inference_steps=5, generator=rng()
    )
    assert {(x.flagged_by, x.status) for x in result.reports} == {("upside down", "unresolved")}


@pytest.mark.parametrize(("lead", "flagged"), [(0.2, False), (1.0, True)])
def test_a_slight_lead_over_mirror_images_is_ordinary_however_steady(lead, flagged):
    runs = 0.05 * torch.randn(200, 3, 3, generator=rng()).double()
    runs[:, 0, 0] += lead
    state = UpsideDown().fit(runs)
    limit = max(UpsideDown().score_ordinary(run, state) for run in runs)
    assert (UpsideDown().score(torch.tensor([[lead, 0, 0]]), state) > limit) == flagged


def test_an_unflagged_image_of_a_model_with_no_prompt_is_stock():
    pipe, arguments = family("ddim")
    thresholds = limited(prss.calibrate(pipe, ORDINARY[:3], 0.25, **arguments), 1e30)
    result = auto(pipe, thresholds)(generator=rng(), **arguments)
    assert result.images == pipe(generator=rng(), **arguments).images
    assert (result.reports[0].status, list(scores(result.reports[0]))) == ("clean", ["upside down"])
