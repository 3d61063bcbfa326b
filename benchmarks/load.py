"""500 requests from 16 clients against `prss serve --model testbed`, on loopback."""

import base64
import io
import random
import re
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import openai
import psutil
from common import PLANTS, PRSS, fresh_prompts, table
from PIL import Image

import prss
from prss import testbed
from prss.core.randomness import seeded

REQUESTS, CLIENTS = 500, 16
BAD = [
    {"prompt": " "},
    {"prompt": "a red bag", "n": 99},
    {"prompt": "a red bag", "size": "64x64"},
    {"prompt": "a red bag", "extra_body": {"guidance_scale": 0}},
    {"prompt": "red " * 5000},
]

rng = random.Random(0)
prompts = [item.prompt for item in PLANTS[::2]] + fresh_prompts("load", 48)
good = [{"prompt": prompt, "extra_body": {"seed": seed}} for seed, prompt in enumerate(prompts)]
requests = [rng.choice(BAD if rng.random() < 0.15 else good) for _ in range(REQUESTS)]

guard = prss.Guard(
    testbed.load_pipeline(),
    testbed.load_thresholds(),
    testbed.load_paraphraser(),
    "watch",
    on_unresolved="ignore",
)
solo, solo_seconds = {}, {}
for seed, prompt in enumerate(prompts):
    started = time.perf_counter()
    solo[prompt] = guard(prompt, generator=seeded([seed]), num_inference_steps=testbed.STEPS)
    solo_seconds[prompt] = time.perf_counter() - started


def verdict(client: openai.OpenAI, request: dict[str, Any]) -> str:
    try:
        (answer,) = client.images.generate(**request).data
    except openai.BadRequestError as error:
        if request in BAD:
            return "bad, refused"
        expected = solo[request["prompt"]].reports[0].status == "unresolved"
        return "unresolved, refused" if expected else f"WRONG: {error.code}"
    if request in BAD:
        return "WRONG: a bad request was served"
    (image,), (report,) = solo[request["prompt"]].images, solo[request["prompt"]].reports
    served = Image.open(io.BytesIO(base64.b64decode(answer.b64_json)))
    same = served.tobytes() == image.tobytes() and answer.revised_prompt == report.prompt_used
    return f"{report.status}, equal to solo" if same else "WRONG: differs from solo"


def line(name: str, seconds: list[float], total: float) -> dict[str, str]:
    median, slow = np.percentile(seconds, [50, 95])
    return {
        "caller": name,
        "good requests a second": f"{len(seconds) / total:.2f}",
        "median latency": f"{median:.2f} s",
        "95th percentile": f"{slow:.2f} s",
    }


command = [*PRSS, "serve", "--model", "testbed", "--method", "watch", "--port", "0"]
with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
    try:
        address = re.findall(r"http://\S+", server.stdout.readline())[0]
        client = openai.OpenAI(base_url=f"{address}/v1", api_key="unused", max_retries=0)

        def send(request: dict[str, Any]) -> tuple[str, float, int]:
            started = time.perf_counter()
            outcome = verdict(client, request)
            memory = psutil.Process(server.pid).memory_info().rss
            return outcome, time.perf_counter() - started, memory

        alone = [send(request)[1] for request in rng.choices(good, k=32)]
        started = time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as clients:
            outcomes, seconds, memory = zip(*clients.map(send, requests), strict=True)
        total = time.perf_counter() - started
    finally:
        server.terminate()

direct = [solo_seconds[request["prompt"]] for request in requests if request not in BAD]
loaded = [each for each, request in zip(seconds, requests, strict=True) if request not in BAD]
table(
    "prss serve on the testbed",
    [
        line("the guard, directly", direct, sum(direct)),
        line("one client", alone, sum(alone)),
        line(f"{CLIENTS} clients", loaded, total),
    ],
)
table("Outcomes", [dict(Counter(outcomes))])
marks = range(100, REQUESTS + 1, 100)
table("The server's memory", [{f"after {n}": f"{memory[n - 1] / 2**20:.0f} MB" for n in marks}])
if any(outcome.startswith("WRONG") for outcome in outcomes):
    raise SystemExit(1)
