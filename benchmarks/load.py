"""500 requests from 16 clients against `prss serve --model testbed`, with and without --batch.

The method is the first argument, and `watch` by default.
"""

import base64
import io
import random
import re
import subprocess
import sys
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
METHOD = sys.argv[1] if sys.argv[1:] else "watch"
BAD = [
    {"prompt": " "},
    {"prompt": "a red bag", "n": 99},
    {"prompt": "a red bag", "size": "64x64"},
    {"prompt": "a red bag", "extra_body": {"guidance_scale": -1}},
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
    METHOD,
    on_unresolved="ignore",
)
planted = prss.References(testbed.PLANTED, "backdrop")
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
    if planted.nearest([served])[0].similarity > planted.threshold:
        return "WRONG: a copy"
    if report.status == "unresolved":
        return "unresolved, replaced" if answer.to_dict().get("replaces") is not None else "passed"
    if (answer.prss["status"], answer.revised_prompt) != (report.status, report.prompt_used):
        return "another decision than solo"
    apart = np.abs(np.array(served, int) - np.array(image)).max()
    return f"{report.status}, " + ("equal to solo" if not apart else f"{apart} of 255 from solo")


def line(name: str, seconds: list[float], total: float) -> dict[str, str]:
    median, slow = np.percentile(seconds, [50, 95])
    return {
        "caller": name,
        "good requests a second": f"{len(seconds) / total:.2f}",
        "median latency": f"{median:.2f} s",
        "95th percentile": f"{slow:.2f} s",
    }


def load(*options: str) -> tuple[dict[str, str], Counter[str]]:
    command = [*PRSS, "serve", "--model", "testbed", "--method", METHOD, "--port", "0", *options]
    command.append("--detailed")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = re.findall(r"http://\S+", server.stdout.readline())[0]
            client = openai.OpenAI(base_url=f"{address}/v1", api_key="unused", max_retries=0)

            def send(request: dict[str, Any]) -> tuple[str, float, int]:
                started = time.perf_counter()
                outcome = verdict(client, request)
                memory = psutil.Process(server.pid).memory_info().rss
                return outcome, time.perf_counter() - started, memory

            send(good[0])
            started = time.perf_counter()
            with ThreadPoolExecutor(CLIENTS) as clients:
                outcomes, seconds, memory = zip(*clients.map(send, requests), strict=True)
            total = time.perf_counter() - started
        finally:
            server.terminate()
    kept = [each for each, request in zip(seconds, requests, strict=True) if request not in BAD]
    held = {"memory after 100 and 500": f"{memory[99] / 2**20:.0f}, {memory[-1] / 2**20:.0f} MB"}
    return line(" ".join([f"{CLIENTS} clients", *options]), kept, total) | held, Counter(outcomes)


direct = [solo_seconds[request["prompt"]] for request in requests if request not in BAD]
(plain, exact), (batched, near) = load(), load("--batch", str(CLIENTS))
table(f"prss serve --method {METHOD} on the testbed", [plain, batched])
table("For comparison", [line("the guard, directly", direct, sum(direct))])
table("Outcomes, one by one", [dict(exact)])
table("Outcomes, batched", [dict(near)])
if any("WRONG" in x for x in exact + near) or any(
    "from solo" in x or "another" in x for x in exact
):
    raise SystemExit(1)
