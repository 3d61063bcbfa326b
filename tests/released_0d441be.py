"""What commit 0d441be stored.

`python tests/released_0d441be.py FOLDER`, with that commit's `prss` importable, wrote
tests/data/0d441be.
"""

import json
import os
import shutil
import sys
import tempfile
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from unittest import mock

import requests
import torch
from released import LLM, PARTLY, PLAIN, ROOT, WHOLE, replace_root, write_inputs
from servers import launched
from typer.testing import CliRunner

import prss
from prss import testbed
from prss.cli.app import app

GOLDEN = Path(__file__).parent / "data" / "0d441be"
ORDINARY = (testbed.DATA / "calibration.txt").read_text().splitlines()[:40]
MODEL = "--model testbed --thresholds thresholds.json"
EVALUATE = f"evaluate {MODEL} --dataset data --out run --images 1 --signals magnitude"
COMMANDS = {
    "calibrate": "calibrate --model testbed --prompts ordinary.txt --false-alarms 0.05 --steps 8 "
    "--batch-size 40",
    "generate": f"generate {MODEL} --prompts prompts.txt --out images",
    "scan": f"scan prompts.txt {MODEL} --batch-size 2",
    "audit": f"audit data {MODEL} --out audit --index index --images 1",
    "evaluate": f"{EVALUATE} --methods ss,watch --false-alarms 0.05",
}
SERVE = f"prss serve {MODEL} --log log.jsonl --allowed allowed.json"
ADMIN = "the-operator's-key"
RUNS = {"plain": PLAIN, "whole": WHOLE, "partly": PARTLY}


def guarded_run(name, thresholds):
    guard = prss.Guard(testbed.load_pipeline(), thresholds, testbed.load_paraphraser())
    arguments = {"num_inference_steps": 8, "generator": torch.Generator().manual_seed(0)}
    return guard(RUNS[name], **arguments).reports[0].to_dict()


def _record_links():
    from prss.workflows.evaluate.fetching import fetch

    site = HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler)
    threading.Thread(target=site.serve_forever, daemon=True).start()
    address = f"http://127.0.0.1:{site.server_port}"
    rows = [f"one,{address}/data/00-global.png", f"two,{address}/gone.png"]
    Path("list.csv").write_text("\n".join(["prompt,url", *rows]))
    sources = {name: {"url": f"{address}/list.csv"} for name in ("dataset", "ordinary")}
    fetch(sources, Path("fetched"), None)


def _record_server():
    with launched(*SERVE.split(), env=os.environ | {"PRSS_ADMIN_KEY": ADMIN}) as (_, address):
        key = {"Authorization": f"Bearer {ADMIN}"}
        body = {"prompt": PARTLY, "reason": "licensed"}
        assert requests.post(f"{address}/admin/allowed", json=body, headers=key, timeout=60).ok
        body = {"prompt": WHOLE, "seed": 0, "response_format": "url"}
        reply = requests.post(f"{address}/v1/images/generations", json=body, timeout=60).json()
        Path("link.txt").write_text(reply["data"][0]["url"].removeprefix(address))


def record(out):
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["PRSS_CACHE"] = str(Path("cache").resolve())
        write_inputs()
        Path("ordinary.txt").write_text("\n".join(ORDINARY))
        # The scan's working folder is what an interrupted scan leaves.
        with mock.patch("shutil.rmtree"):
            for command in COMMANDS.values():
                assert CliRunner().invoke(app, command.split()).exit_code in (0, 4), command
        thresholds = prss.Thresholds.load("thresholds.json")
        Path("runs.json").write_text(json.dumps({x: guarded_run(x, thresholds) for x in RUNS}))
        cached = list(prss.LocalParaphraser(**LLM, cache="paraphrases")(PLAIN))
        Path("paraphrases.json").write_text(json.dumps(cached))
        _record_links()
        _record_server()
        for derived in ("data", "run/figures", "run/tables", "cache/indexes"):
            shutil.rmtree(derived)
        for derived in ("*.csv", "prompts.txt", "ordinary.txt", "*/*.html"):
            for path in Path().glob(derived):
                path.unlink()
        replace_root(Path(), str(Path.cwd()), ROOT)
        shutil.copytree(scratch, out, dirs_exist_ok=True)


if __name__ == "__main__":
    record(Path(sys.argv[1]).resolve())
