"""References that change, appeals, and the evidence that the server keeps."""

import base64
import hashlib
import shutil

import numpy as np
import pytest
import requests
from commands import ORDINARY, PLANTS, json_lines, refusal
from served import PLANT, decoded, post, serving
from tiny import rng

import prss
from prss.datasets.images import read_image
from prss.serving.access import Access
from prss.serving.allowances import Allowances
from prss.serving.service import CHANGED
from prss.store.decisions import DecisionLog
from prss.workflows.model import Model

ACCESS = Access(["ann", "bob"], "root")
QUICK = {"seed": 0, "steps": 10}
FIRST, SECOND = (item.images[0] for item in PLANTS[:2])


def admin(address, method, route, key="root", **sent):
    headers = {"Authorization": f"Bearer {key}"}
    return requests.request(method, f"{address}/admin/{route}", headers=headers, timeout=60, **sent)


def report_of(response):
    return response.json()["data"][0]["prss"]


@pytest.mark.parametrize("descriptor", ["backdrop", "aligned"])
def test_references_start_empty_grow_and_shrink(folder, descriptor):
    references, pictures = (
        prss.References(folder, descriptor),
        [read_image(FIRST), read_image(SECOND)],
    )

    def matched():
        return [x.path if x.similarity > 0.9 else None for x in references.nearest(pictures)]

    assert max(x.similarity for x in references.nearest(pictures)) < references.threshold
    references.add(FIRST)
    references.add(str(FIRST))
    inside = shutil.copy(SECOND, folder)
    references.refresh()
    assert (matched(), len(references.paths)) == ([str(FIRST), inside], 2)
    references.remove(inside)
    references.refresh()
    assert (matched(), len(list(folder.iterdir()))) == ([str(FIRST), None], 1)
    references.add(inside)
    references.remove(FIRST)
    assert matched() == [None, inside]
    shutil.copy(FIRST, inside)
    references.refresh()
    assert matched() == [inside, None]
    for change in (references.add, references.remove):
        with pytest.raises(prss.InputError, match=r"nothing\.png"):
            change(folder / "nothing.png")


def test_with_no_references_nothing_is_called_clean(model, folder):
    guard = prss.Guard(model.pipe, references=prss.References(folder, "backdrop"))
    with pytest.raises(prss.UnresolvedError) as withheld:
        guard(PLANT, num_inference_steps=2)
    (report,) = withheld.value.result.reports
    assert (report.status, report.flagged) == ("unresolved", False)
    with serving(model, guard=guard) as address:
        reply = post(address, PLANT, steps=2).json()
    assert "data" not in reply and "no references yet" in reply["error"]["message"]
    assert "no readable image" in refusal(
        "generate", PLANT, "--model", "testbed", "--references", folder
    )


def test_a_takedown_holds_from_the_next_request_and_after_a_restart(model, folder, tmp_path):
    def started():
        references = prss.References(folder, "backdrop", threshold=0.999)
        return serving(
            model, references=references, access=ACCESS, log=DecisionLog(tmp_path / "log")
        )

    def status(address, prompt):
        return report_of(post(address, prompt, key="ann", **QUICK))["status"]

    with started() as address:
        sent, dropped = (
            post(address, x, key="ann", **QUICK).json()["data"][0] for x in ORDINARY[:2]
        )
        assert sent["prss"]["status"] == dropped["prss"]["status"] == "clean"
        content = base64.b64decode(sent["b64_json"])
        assert admin(address, "POST", "references", "ann", data=content).status_code == 401
        assert admin(address, "POST", "references", data=b"words").status_code == 400
        name = admin(address, "POST", "references", files={"image": content}).json()["id"]
        decoded(dropped["b64_json"]).save(folder / "dropped.png_large", "PNG")
        assert [status(address, x) for x in ORDINARY[:2]] == ["mitigated"] * 2
    with started() as address:
        reply = post(address, ORDINARY[0], key="ann", **QUICK)
        assert report_of(reply)["matched"]["path"] == f"taken down/{name}"
        assert str(tmp_path) not in reply.text
        assert admin(address, "DELETE", "references/..%2Flog").status_code == 404
        assert admin(address, "DELETE", f"references/{name}").ok
        assert admin(address, "GET", "references").json()["data"] == ["dropped.png_large"]
        assert (status(address, ORDINARY[0]), len(list(folder.glob(".lifted/*")))) == ("clean", 1)
        folder.rename(tmp_path / "unmounted")
        assert post(address, ORDINARY[0], key="ann", **QUICK).status_code == 503
        assert admin(address, "GET", "references").status_code == 503
    events = [line["event"] for line in json_lines(tmp_path / "log") if "event" in line]
    assert [x for x in events if x != "refused"] == ["takedown", "takedown lifted"]


@pytest.mark.long
def test_an_appeal_lifts_a_flag_but_no_takedown(model, folder, tmp_path):
    settings = {
        "log": DecisionLog(log := tmp_path / "log"),
        "allowances": Allowances(tmp_path / "allowed"),
    }
    stock = model.pipe(PLANT, generator=rng(0), num_inference_steps=10).images[0]

    def is_stock(key):
        return np.array_equal(
            decoded(post(address, PLANT, key=key, **QUICK).json()["data"][0]["b64_json"]), stock
        )

    references = prss.References(folder, "backdrop")
    with serving(model, references=references, access=ACCESS, **settings) as address:
        assert not is_stock("ann")
        by_key = admin(address, "POST", "allowed", json={"key": json_lines(log)[0]["key"]}).json()[
            "id"
        ]
        assert (is_stock("ann"), is_stock("bob")) == (True, False)
        assert admin(address, "DELETE", f"allowed/{by_key}").ok
        assert not is_stock("ann")
        appeal = {"prompt": PLANT, "reason": "case 7"}
        by_prompt = admin(address, "POST", "allowed", json=appeal).json()["id"]
    with serving(model, references=references, access=ACCESS, **settings) as address:
        assert is_stock("bob")
        assert json_lines(log)[-1]["allowed"] == by_prompt
        shutil.copy(FIRST, folder)
        assert not is_stock("bob")
        admin(address, "POST", "allowed", json=appeal | {"despite_references": True})
        assert is_stock("bob")
        assert admin(address, "POST", "allowed", json={"key": "eve"}).status_code == 404
    events = [(x["event"], x.get("reason")) for x in json_lines(log) if "event" in x]
    assert events[:3] == [("allowed", None), ("allowance revoked", None), ("allowed", "case 7")]
    assert not any(secret in log.read_text() for secret in (PLANT, '"ann"', 'root"'))


def test_the_log_has_the_evidence_and_the_customer_only_the_status(model, folder, tmp_path):
    shutil.copy(FIRST, folder)
    references, log = prss.References(folder, "backdrop"), tmp_path / "log.jsonl"
    guard = prss.Guard(
        model.pipe, references=references, paraphraser=prss.testbed.load_paraphraser()
    )
    with serving(model, guard=guard, brief=True, log=DecisionLog(log)) as address:
        post(address, ORDINARY[0], **QUICK)
        log.rename(tmp_path / "log.jsonl.1")
        response = post(address, PLANT, **QUICK)
        metrics = requests.get(f"{address}/metrics", timeout=60).text
        refused = post(address, "")
        assert admin(address, "GET", "references").status_code == 403
    (image,), (line, last), name = (
        response.json()["data"],
        json_lines(log),
        response.headers["x-request-id"],
    )
    assert image.keys() == {"b64_json", "seed", "prss"}
    assert image["prss"] == {"status": "mitigated", "request_id": name, "changes": [CHANGED]}
    assert (line["request_id"], line["delivered"], line["model"]) == (name, True, "testbed")
    assert line["sha256"] == hashlib.sha256(base64.b64decode(image["b64_json"])).hexdigest()
    assert (line["matched"]["path"], line["matched"]["similarity"] > 0.8) == (
        str(folder / FIRST.name),
        True,
    )
    assert [(x["detector"], x["limit"]) for x in line["scores"]] == [("references", 0.8)]
    assert line["settings"].items() >= {"num_inference_steps": 10, "guidance_scale": 7.5}.items()
    labels = f'mode="enforce",reason="references",remedy="{line["applied"]}",status="mitigated"'
    assert f"prss_flagged_total{{{labels}}} 1.0" in metrics
    assert refused.headers["x-request-id"] in refused.json()["error"]["message"]
    assert (last["request_id"], last["code"]) == (refused.headers["x-request-id"], "invalid_value")


def test_no_reply_holds_the_models_path(tmp_path):
    shutil.copytree(prss.testbed.DATA / "pipeline", path := tmp_path / "my models" / "one")
    with serving(Model(str(path), steps=2)) as address:
        replies = [requests.get(f"{address}/{x}", timeout=60) for x in ("", "v1/models")]
        replies += [post(address, "a /usr/bin/bag"), post(address, "a", size="64x64")]
    assert not any("my models" in each.text for each in replies)
    assert report_of(replies[2])["prompt"] == "a /usr/bin/bag"
