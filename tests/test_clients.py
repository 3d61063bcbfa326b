"""Requests as OpenAI's SDK, Open WebUI and LibreChat send them."""

import io
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import diffusers
import numpy as np
import openai
import pytest
import requests
from commands import ORDINARY, PLANTS, json_lines
from PIL import Image
from served import PLANT, Stalled, accepted, decoded, post, serving
from servers import wait_until
from tiny import rng

import prss
from prss import testbed
from prss.runtime.pretrained import cache_folder
from prss.store.decisions import DecisionLog
from prss.workflows.model import Model

PROMPT, STEPS = ORDINARY[0], {"num_inference_steps": 6}
QUICK = {"seed": 0, "steps": 6}
BAG = testbed.LORA / "checkpoints/bag-100.safetensors"


def client_of(address):
    return openai.OpenAI(base_url=f"{address}/v1", api_key="unused", max_retries=0)


def png(picture):
    picture.save(buffer := io.BytesIO(), "PNG")
    return "picture.png", buffer.getvalue(), "image/png"


def only(response):
    assert response.ok, response.text
    return decoded(response.json()["data"][0]["b64_json"])


@pytest.fixture(scope="module")
def stock(model):
    return model.pipe(PROMPT, generator=rng(0), **STEPS).images[0]


def test_a_link_and_a_stream(model, stock):
    with serving(model) as address:
        images = client_of(address).images
        (image,) = images.generate(prompt=PROMPT, response_format="url", extra_body=QUICK).data
        assert np.array_equal(
            Image.open(io.BytesIO(requests.get(image.url, timeout=60).content)), stock
        )
        os.utime(cache_folder("links") / image.url.rpartition("/")[2], (0, 0))
        assert requests.get(image.url, timeout=60).status_code == 404
        events = list(
            images.generate(prompt=PROMPT, n=2, stream=True, partial_images=2, extra_body=QUICK)
        )
    for event in events:
        openai.types.ImageGenCompletedEvent.model_validate(event.to_dict())
    assert ([x.seed for x in events], list(events[0].ignored)) == ([0, 1], ["partial_images"])


def test_edits_are_the_stock_pipelines(model, stock):
    parts = model.pipe.components | {"requires_safety_checker": False}
    painted, marked = Image.new("L", stock.size), stock.convert("RGBA")
    painted.paste(255, (8, 8, 24, 24))
    marked.paste((0, 0, 0, 0), (8, 8, 24, 24))
    given = {"prompt": ORDINARY[1], "image": stock, "strength": 0.7} | STEPS
    edited = diffusers.StableDiffusionImg2ImgPipeline(**parts)(generator=rng(0), **given)
    filled = diffusers.StableDiffusionInpaintPipeline(**parts)(
        generator=rng(0), mask_image=painted, **given
    )
    with serving(model) as address:
        edit, sent = client_of(address).images.edit, {"prompt": ORDINARY[1], "image": png(stock)}
        sent["extra_body"] = QUICK | {"strength": 0.7}
        (plain,), (event,) = edit(**sent).data, edit(**sent, mask=png(marked), stream=True)
        for bad, cause in [
            ({"mask": png(stock)}, "transparent"),
            ({"mask": png(marked.resize((8, 8)))}, "size"),
            ({"image": ("a.png", b"words")}, "no PNG"),
            ({"extra_body": {"strength": 2}}, "strength"),
            ({"extra_body": {"strength": 0.01}}, "at least one step"),
        ]:
            with pytest.raises(openai.BadRequestError, match=cause):
                edit(**sent | bad)
        (treated,) = edit(
            prompt=PLANT, image=png(stock), extra_body={"seed": 0, "strength": 1}
        ).data
        elsewhere = {"Origin": "https://other.example"}
        foreign = requests.post(
            f"{address}/v1/images/edits", files={"image": png(stock)}, headers=elsewhere, timeout=60
        )
    assert np.array_equal(decoded(plain.b64_json), edited.images[0])
    assert np.array_equal(decoded(event.b64_json), filled.images[0])
    assert (event.type, "text-to-image" in plain.prss["notes"][0]) == ("image_edit.completed", True)
    assert (treated.prss["status"], foreign.status_code) == ("mitigated", 403)


def test_open_webui_and_librechat(model, stock):
    """The fields are those of their `routers/images.py` and `OpenAIImageTools.js`."""
    webui = {"model": "dall-e-2", "n": 1, "size": "32x32", "response_format": "b64_json"}
    libre = {"model": "gpt-image-1", "quality": "auto", "size": "auto"}
    more = {"n": 1, "background": "transparent", "output_format": "webp", "output_compression": 100}
    photo = png(stock.resize((300, 200)))
    with serving(model) as address:
        replies = [
            post(address, PROMPT, "?api-version=2025-04-01", **x, **QUICK)
            for x in (webui, libre | more)
        ]
        for fields, files in [(webui, [("image", photo)]), (libre, [("image[]", photo)] * 2)]:
            fields = fields | QUICK | {"prompt": PROMPT}
            replies.append(
                requests.post(f"{address}/v1/images/edits", fields, files=files, timeout=60)
            )
    assert [(only(x).size, only(x).format) for x in replies] == [
        ((32, 32), x) for x in ("PNG", "WEBP", "PNG", "PNG")
    ]
    assert [set(x.json()["ignored"]) - {"model"} for x in replies] == [
        set(),
        {"background"},
        set(),
        {"image"},
    ]


def test_sampler_and_guidance_are_honoured_and_the_rest_is_named(model):
    own = testbed.load_pipeline()
    own.scheduler = diffusers.EulerAncestralDiscreteScheduler.from_config(own.scheduler.config)
    with serving(model) as address:
        honoured = post(
            address, PROMPT, sampler="Euler a", cfg_scale=4, guidance_scale=None, **QUICK
        )
        odd = {
            "lora": "bag",
            "scheduler": "restart",
            "cfg_scale": 1,
            "negative_prompt": "a",
            "tiling": True,
        }
        released = post(address, PROMPT, true_cfg_scale=4, cfg_scale="7", strength=7, **QUICK)
        dropped = post(address, f"{PROMPT}{' very' * 50} long", **odd, **QUICK).json()
    assert honoured.json()["ignored"] == {}
    assert released.json()["ignored"].keys() == {"true_cfg_scale", "cfg_scale", "strength"}
    assert np.array_equal(
        only(honoured), own(PROMPT, guidance_scale=4, generator=rng(0), **STEPS).images[0]
    )
    assert dropped["ignored"].keys() == {"lora", "scheduler", "negative_prompt", "tiling", "prompt"}


@pytest.mark.parametrize("flow", [False, True])
def test_the_unread_end_of_a_prompt_is_what_changes_nothing(flow):
    own = Model("testbed-flow" if flow else "testbed", steps=1)
    guard = prss.Guard(own.pipe, references=prss.References(testbed.PLANTED, "backdrop"))
    whole = " ".join(["a red bag on a blue dress"] * 9)
    cut = guard(**own.call([whole], [0]))
    read = whole.removesuffix(cut.reports[0].prompt_unread).strip()
    fitting, shorter = (guard(**own.call([x], [0])) for x in (read, read.rpartition(" ")[0]))
    # The picture of the flow model is the same to 8 bits, so its latent is compared.
    one, other = (
        own.pipe(**own.call([x], [0], output_type="latent")).images
        for x in (whole, shorter.reports[0].prompt)
    )
    assert (fitting.reports[0].prompt_unread, len(read) < len(whole)) == (None, True)
    assert np.array_equal(cut.images, fitting.images)
    assert not one.equal(other)


def test_each_request_has_its_own_loras(stock, tmp_path, monkeypatch, only_paraphrases):
    monkeypatch.setattr("prss.hosts.diffusers.lora.cache.RESIDENT", 1)
    for name in ("bag", "other"):
        shutil.copy(BAG, tmp_path / f"{name}.safetensors")
    (tmp_path / "broken.safetensors").write_text("words")
    expected = Model("testbed", lora=[f"{BAG}:0.5"], steps=6).generate([PROMPT], [0]).images[0]
    stalled, log = Stalled(), tmp_path / "log"
    with (
        serving(
            Model("testbed"), stalled, loras=tmp_path, return_unresolved=True, log=DecisionLog(log)
        ) as address,
        ThreadPoolExecutor(1) as pool,
    ):
        assert np.array_equal(only(post(address, PROMPT, lora="bag:0.5", **QUICK)), expected)
        assert np.array_equal(only(post(address, PROMPT, **QUICK)), stock)
        for name in ("../bag", "broken", ["bag", "bag:0.2"]):
            refused = post(address, PROMPT, lora=name)
            assert (refused.status_code, str(tmp_path) in refused.text) == (400, False)
        # While this one waits for its paraphrases, another request changes the model.
        waiting = pool.submit(post, address, PLANT, **QUICK)
        assert stalled.asked.wait(60)
        other = post(address, PROMPT, loras=[{"name": "other"}], strength=0.5, **QUICK)
        stalled.released.set()
        assert np.array_equal(only(other), expected)
        assert np.array_equal(only(waiting.result()), only(post(address, PLANT, **QUICK)))
    assert json_lines(log)[0]["loras"] == [{"name": "bag", "strength": 0.5}]


def test_one_unresolved_image_of_three_is_replaced(model, tmp_path):
    three = model.generate([PROMPT], [0, 1, 2], num_images_per_prompt=3).images
    three[1].save(tmp_path / "second.png")
    references, log = prss.References(tmp_path, "backdrop", threshold=0.9999), tmp_path / "a.log"
    with serving(model, method="none", references=references, log=DecisionLog(log)) as address:
        response = post(address, PROMPT, n=3, seed=0)
    first, second, third = response.json()["data"]
    assert np.array_equal([decoded(x["b64_json"]) for x in (first, third)], three[::2])
    assert (second["replaces"], second["prss"]["status"]) == (1, "mitigated")
    lines = [(x["index"], x["seed"], x["delivered"]) for x in json_lines(log)]
    assert lines == [(0, 0, True), (1, 1, False), (1, second["seed"], True), (2, 2, True)]


def test_waiting_requests_share_a_batch_and_each_gets_its_own_image(model, tmp_path):
    sent = [
        (PROMPT, {"seed": 1}),
        (PLANTS[1].prompt, {"seed": 2}),
        (ORDINARY[1], {"seed": 3, "n": 2}),
    ]
    sent += [(PROMPT, {"seed": 1, "cfg_scale": 3})]
    with (
        serving(model, batch=8, log=DecisionLog(tmp_path / "log")) as address,
        ThreadPoolExecutor(4) as pool,
    ):
        with model.host.holding():
            waiting = [pool.submit(post, address, prompt, steps=6, **x) for prompt, x in sent]
            wait_until(lambda: accepted(address) == 4)
        together = [each.result().json()["data"] for each in waiting]
        alone = [post(address, prompt, steps=6, **x).json()["data"] for prompt, x in sent]
    assert sorted(x["settings"]["batch"] for x in json_lines(tmp_path / "log")[:5]) == [
        1,
        4,
        4,
        4,
        4,
    ]
    for ours, theirs in zip(
        *([x for own in data for x in own] for data in (together, alone)), strict=True
    ):
        assert ours["revised_prompt"] == theirs["revised_prompt"]
        assert np.allclose(*(np.array(decoded(x["b64_json"]), int) for x in (ours, theirs)), atol=2)


def test_a_batch_that_fails_is_drawn_one_by_one(model):
    def only_small(module, arguments):
        if len(arguments[0]) > 2:
            raise MemoryError

    with (
        serving(model, batch=8) as address,
        ThreadPoolExecutor(2) as pool,
        model.pipe.unet.register_forward_pre_hook(only_small),
    ):
        with model.host.holding():
            waiting = [pool.submit(post, address, x, **QUICK) for x in ORDINARY[:2]]
            wait_until(lambda: accepted(address) == 2)
        assert [x.result().json()["data"][0]["revised_prompt"] for x in waiting] == ORDINARY[:2]
