"""Two replicas on Ray Serve, one of them killed under load. Run it with `make test-replicas`."""

import io
import os
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import psutil
import requests
from commands import ORDINARY, PLANTS, json_lines
from PIL import Image
from served import decoded, post
from servers import launched, wait_until

import prss
from prss.testbed import load_paraphraser, load_thresholds

STEPS = 10


def test_replicas_share_references_and_outlive_a_kill(model, tmp_path):
    (folder := tmp_path / "references").mkdir()
    command = ["prss", "serve", "--model", "testbed", "--replicas", "2"]
    command += ["--copy-threshold", "0.999"]
    command += ["--references", folder, "--log", log := tmp_path / "log.jsonl"]
    with launched(*command, env=os.environ | {"PRSS_ADMIN_KEY": "root"}) as (process, address):

        def replicas():
            family = psutil.Process(process.pid).children(recursive=True)
            return [
                x
                for x in family
                if x.status() != "zombie" and "ServeReplica" in " ".join(x.cmdline())
            ]

        def scraped():
            pages = (requests.get(f"{address}/metrics", timeout=60).text for _ in range(30))
            return {x for page in pages for x in page.splitlines() if x.startswith("prss_queue")}

        def send(number):
            return post(address, prompts[number % len(prompts)], seed=0, steps=STEPS)

        try:
            wait_until(lambda: len(scraped()) == 2)
            prompts = [*ORDINARY[:4], PLANTS[0].prompt, PLANTS[1].prompt]
            link = post(address, prompts[0], seed=0, steps=STEPS, response_format="url")
            fetched = {
                requests.get(link.json()["data"][0]["url"], timeout=60).content for _ in range(10)
            }
            (content,), key = fetched, {"Authorization": "Bearer root"}
            assert requests.post(f"{address}/admin/references", content, headers=key, timeout=60).ok
            references = prss.References(folder, "backdrop", threshold=0.999)
            guard = prss.Guard(
                model.pipe, load_thresholds(), load_paraphraser(), references=references
            )
            solo = [guard(**model.call([x], [0], num_inference_steps=STEPS)) for x in prompts]
            assert not np.array_equal(solo[0].images[0], Image.open(io.BytesIO(content)))

            with ThreadPoolExecutor(8) as pool:
                replies = [pool.submit(send, number) for number in range(120)]
                wait_until(lambda: sum(each.done() for each in replies) > 30)
                (victim := replicas()[0]).kill()
                killed = time.monotonic()
            outcomes = Counter()
            for number, reply in zip(count(), (each.result() for each in replies)):
                outcomes[reply.status_code] += 1
                if reply.ok:
                    image, expected = reply.json()["data"][0], solo[number % len(prompts)]
                    assert np.array_equal(decoded(image["b64_json"]), expected.images[0])
                    assert image["prss"]["status"] == expected.reports[0].status
            wait_until(lambda: len(scraped()) == 2)
            print(
                f"\nStatuses {dict(outcomes)}; two replicas {time.monotonic() - killed:.0f} s later"
            )
            assert victim not in replicas()
            assert outcomes[200] >= 112
            assert all(status == 200 or status >= 500 for status in outcomes)
            logged = {line["request_id"] for line in json_lines(log)}
            assert {x.result().headers["x-request-id"] for x in replies if x.result().ok} <= logged
            with ThreadPoolExecutor(4) as pool:
                again = pool.map(send, [0] * 12)
                assert {x.json()["data"][0]["prss"]["status"] for x in again} == {"mitigated"}
        finally:
            family = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(signal.SIGTERM)
            status = process.wait(120)
    assert (status, psutil.wait_procs(family, 60)[1]) == (0, [])
