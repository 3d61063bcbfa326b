import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import requests
import torch
from commands import ORDINARY
from served import PLANT, Stalled, accepted, decoded, post, serving
from servers import launched, wait_until
from tiny import rng


@pytest.mark.long
def test_openais_client_a_key_the_log_and_sigterm(model, tmp_path):
    command = "prss", "serve", "--model", "testbed", "--log", tmp_path / "log.jsonl"
    with launched(*command, env=os.environ | {"PRSS_API_KEY": "secret"}) as (process, address):
        client = openai.OpenAI(base_url=f"{address}/v1", api_key="secret", max_retries=0)
        assert [each.id for each in client.models.list()] == ["testbed"]
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").images.generate(prompt=PLANT)
        clean = client.images.generate(prompt=ORDINARY[0], size="32x32", extra_body={"seed": 3})
        stock = model.pipe(ORDINARY[0], generator=rng(3), **model.arguments).images[0]
        assert np.array_equal(decoded(clean.data[0].b64_json), stock)
        metrics = requests.get(f"{address}/metrics", timeout=60).text
        assert 'prss_images_total{status="clean"} 1.0' in metrics

        with ThreadPoolExecutor(1) as pool:
            slow = pool.submit(
                client.images.generate, prompt=PLANT, n=2, extra_body={"steps": 50, "seed": 0}
            )
            wait_until(lambda: accepted(address) == 1)
            process.send_signal(signal.SIGTERM)
        image = slow.result().data[0]
        assert (image.revised_prompt, image.prss.keys()) == (
            None,
            {"status", "request_id", "changes"},
        )
        process.wait(60)
    log = (tmp_path / "log.jsonl").read_text()
    assert [json.loads(line)["status"] for line in log.splitlines()] == [
        "clean",
        "mitigated",
        "mitigated",
    ]
    assert "dress" not in log


def test_bad_requests_are_refused_in_openais_shape(model):
    bad = [
        ({"prompt": " "}, 400, "invalid_value"),
        ({"prompt": "a" * 8001}, 400, "invalid_value"),
        ({"prompt": "a" * 300_000}, 413, "body_too_large"),
        ({"prompt": 7}, 400, "invalid_value"),
        ({"prompt": "\ud800"}, 400, "invalid_value"),
        ({"prompt": "a", "n": 11}, 400, "invalid_value"),
        ({"prompt": "a", "steps": 151}, 400, "invalid_value"),
        ({"prompt": "a", "size": "4096x4096"}, 400, "invalid_value"),
        ({"prompt": "a", "guidance_scale": -1}, 400, "invalid_value"),
        ({"prompt": "a", "response_format": "file"}, 400, "invalid_value"),
        ({"prompt": "a", "size": "64x64"}, 400, "uncalibrated_settings"),
        ({"prompt": "a", "query": "?compare=1"}, 403, "compare_is_off"),
        ({"prompt": "a", "query": "/nowhere"}, 404, "unknown_route"),
    ]
    with serving(model) as address:
        for fields, status, code in bad:
            response = post(address, **fields)
            assert (response.status_code, response.json()["error"]["code"]) == (status, code), (
                fields
            )
            assert response.json()["error"].keys() == {"message", "type", "param", "code"}
        assert (
            requests.get(
                f"{address}/v1/models", headers={"Host": "other.example"}, timeout=60
            ).status_code
            == 403
        )


def test_unresolved_is_refused_unless_asked_for(model):
    with serving(model, method="none") as address:
        assert post(address, PLANT, seed=0).json()["error"]["code"] == "unresolved_memorization"
    with serving(model, method="none", return_unresolved=True) as address:
        assert post(address, PLANT, seed=0).json()["data"][0]["prss"]["status"] == "unresolved"


def test_a_slow_llm_holds_up_no_clean_request_and_a_dead_one_means_pr(model):
    stalled = Stalled()
    with (
        serving(model, stalled, "watch", queue=2, return_unresolved=True) as address,
        ThreadPoolExecutor(2) as pool,
    ):
        first = pool.submit(post, address, PLANT, seed=0)
        assert stalled.asked.wait(60)
        assert post(address, ORDINARY[0], seed=0).status_code == 200
        pool.submit(post, address, PLANT, seed=0)
        wait_until(lambda: accepted(address) == 2)
        full = post(address, ORDINARY[0])
        stalled.released.set()
        assert (full.status_code, int(full.headers["Retry-After"]) > 0) == (429, True)
        assert first.result().json()["data"][0]["prss"]["applied"] == "pr"


def test_a_client_that_hangs_up_frees_its_place(model, only_paraphrases):
    stalled, body = Stalled(), json.dumps({"prompt": PLANT, "seed": 0})
    head = (
        "POST /v1/images/generations HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json"
    )
    with serving(model, stalled, queue=1) as address:
        with socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2]))) as client:
            client.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
            assert stalled.asked.wait(60)
        stalled.released.set()
        wait_until(lambda: accepted(address) == 0)
        assert 'outcome="client_left"} 1.0' in requests.get(f"{address}/metrics", timeout=60).text
        assert post(address, ORDINARY[0], seed=0).status_code == 200


def test_out_of_memory_leaves_it_serving(model):
    def exhaust(*_):
        raise torch.OutOfMemoryError

    with serving(model) as address:
        with model.pipe.unet.register_forward_hook(exhaust):
            assert post(address, ORDINARY[0]).status_code == 503
        assert post(address, ORDINARY[0], seed=0).status_code == 200
