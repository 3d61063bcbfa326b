"""What a GPU does to a run, acted out on the CPU: reused buffers, offloading, and little memory."""

import shutil

import accelerate
import pytest
import torch
from commands import ORDINARY, PLANTS
from families import family
from tiny import ALWAYS, NEVER, OTHER, PROMPT, denoiser_of, guard, relative_error, rng

import prss
from prss import testbed as zoo
from prss.workflows import model as models

SHORT = {"num_inference_steps": 3, "output_type": "latent"}


def reuse_buffers(denoiser):
    """As a CUDA graph does, each call spoils what the last one returned."""
    returned = []

    def spoil(module, args):
        while returned:
            returned.pop().fill_(torch.nan)

    def keep(module, args, output):
        returned.extend([] if output[0].requires_grad else [output[0]])

    denoiser.register_forward_pre_hook(spoil)
    denoiser.register_forward_hook(keep)


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["sd1", "turbo", "flux"])
@pytest.mark.parametrize("method", ["prss", "auto"])
def test_a_denoiser_that_reuses_its_buffers(name, method):
    def guarded(pipe, arguments):
        thresholds = prss.calibrate(pipe, [PROMPT, OTHER], 0.5, cache=False, **arguments)
        limits = [thresholds] if method == "auto" else [ALWAYS, NEVER]
        calls = (guard(pipe, each, method=method, max_attempts=1) for each in limits)
        return thresholds, [call(PROMPT, generator=rng(), **arguments).images for call in calls]

    pipe, arguments = family(name)
    arguments["num_inference_steps"] = 2
    thresholds, expected = guarded(pipe, arguments)
    reuse_buffers(denoiser_of(pipe))
    again, images = guarded(pipe, arguments)
    assert again == thresholds and all(map(torch.equal, images, expected))


@pytest.mark.sampled
@pytest.mark.parametrize("kind", ["leaf_level", "block_level"])
def test_gradients_hold_when_weights_leave_after_each_layer(pipe, tmp_path, kind):
    """Offloading to disk swaps the weights out on a CPU, as offloading to the CPU does on a GPU."""

    def engineered():
        images = guard(pipe, method="pr")(PROMPT, generator=rng(), **SHORT).images
        return images, prss.scan(pipe, [PROMPT], explain=True, num_inference_steps=3)[0].words

    expected, words = engineered()
    blocks = {"num_blocks_per_group": 1} if kind == "block_level" else {}
    cpu = torch.device("cpu")
    pipe.unet.enable_group_offload(cpu, cpu, kind, offload_to_disk_path=str(tmp_path), **blocks)
    images, again = engineered()
    assert relative_error(images, expected) < 1e-4
    assert dict(again) == pytest.approx(dict(words), abs=1e-3)


def test_a_gradient_leaves_sequentially_offloaded_weights_trainable(pipe):
    accelerate.cpu_offload(pipe.unet, torch.device("cpu"))
    guard(pipe, method="pr")(PROMPT, generator=rng(), **SHORT)
    assert all(weight.requires_grad for weight in pipe.unet.parameters())


@pytest.mark.sampled
@pytest.mark.parametrize("method", ["auto", "watch", "pr", "padding"])
def test_under_model_offloading_one_model_is_on_the_device_at_a_time(method, monkeypatch):
    (pipe := zoo.load_pipeline()).enable_model_cpu_offload(device="cpu")
    parts, present, most = (pipe.text_encoder, pipe.unet, pipe.vae), set(), []
    offload = type(pipe._all_hooks[0].hook)
    arrive, leave = offload.pre_forward, offload.init_hook

    def arriving(hook, module, *args, **kwargs):
        if hook.prev_module_hook:
            hook.prev_module_hook.offload()
        present.add(module)
        most.append(len(present))
        return arrive(hook, module, *args, **kwargs)

    monkeypatch.setattr(offload, "pre_forward", arriving)
    monkeypatch.setattr(offload, "init_hook", lambda *x: present.discard(x[1]) or leave(*x))
    guarded = prss.Guard(
        pipe, zoo.load_thresholds(), zoo.load_paraphraser(), method, on_unresolved="ignore"
    )
    assert guarded(PLANTS[0].prompt, generator=rng(), num_inference_steps=20).reports[0].flagged
    assert max(most) == 1 and not present & {*parts}


COMMANDS = {
    "calibrate": lambda pipe, out: (
        prss.calibrate(pipe, ORDINARY[:5], 0.2, cache=False, num_inference_steps=2).flag
    ),
    "scan": lambda pipe, out: [x.score for x in prss.scan(pipe, ORDINARY[:5], explain=True)],
    "audit": lambda pipe, out: len(
        prss.audit(
            pipe, out / "set", descriptor="backdrop", images=2, steps=4, out=out / "audit"
        ).copied
    ),
    "evaluate": lambda pipe, out: list(
        prss.evaluate(
            pipe,
            out=out / "run",
            limit=1,
            methods="ss",
            signals="magnitude",
            steps=2,
            flags=1,
            thresholds=ALWAYS,
        ).similarity
    ),
}


@pytest.mark.long
@pytest.mark.sampled
@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_fits_where_one_stock_image_does(command, tmp_path, monkeypatch):
    monkeypatch.setattr("prss.workflows.evaluate.report._figures", lambda *_: [])

    def result(folder, pipe):
        (folder / "set").mkdir(parents=True)
        for plant in PLANTS[:2]:
            shutil.copy(plant.images[0], folder / "set")
            (folder / "set" / plant.images[0].name).with_suffix(".txt").write_text(plant.prompt)
        return COMMANDS[command](pipe, folder)

    def limited(rows):
        def check(module, args):
            if len(args[0]) > (1 if args[0].requires_grad else rows):
                raise torch.OutOfMemoryError("out of memory")

        return check

    expected, small = result(tmp_path / "roomy", zoo.load_pipeline()), zoo.load_pipeline()
    small.unet.conv_in.register_forward_pre_hook(limited(2))
    small.vae.decoder.register_forward_pre_hook(limited(1))
    assert result(tmp_path / "tight", small) == pytest.approx(expected, abs=0.02)
    assert not small.vae.use_slicing


def test_on_a_cpu_large_pictures_are_made_one_at_a_time(testbed):
    sizes = [
        models.Model(testbed, width=side).in_slices(range(5), lambda part: [len(part)])
        for side in (32, 128, 256)
    ]
    assert sizes == [[5], [2, 2, 1], [1] * 5]
