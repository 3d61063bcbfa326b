"""With no option given, nothing that is flagged, banned or private goes out."""

import base64
import errno
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import requests
import torch
from commands import ORDINARY, PLANTS, json_lines, refusal, run
from PIL import Image
from served import PLANT, accepted, decoded, post, serving
from servers import wait_until
from test_takedowns import ACCESS, FIRST, QUICK, SECOND, admin
from tiny import NEVER, PROMPT, rng

import prss
from prss import testbed
from prss.datasets.images import read_image
from prss.hosts.diffusers.host import DiffusersHost
from prss.store.decisions import DecisionLog

STEPS = {"num_inference_steps": testbed.STEPS}


def health(address, key=""):
    return requests.get(f"{address}/health", headers={"Authorization": f"Bearer {key}"}, timeout=60)


def test_the_guard_tries_other_seeds_and_then_raises_with_the_other_images(model):
    guard = prss.Guard(model.pipe, testbed.load_thresholds(), lambda _: [], "none")
    prompts = [ORDINARY[0], PLANT]
    with pytest.raises(prss.UnresolvedError, match="1 of 2") as withheld:
        guard(prompts, generator=rng(), **STEPS)
    result = withheld.value.result
    assert result.images == [model.pipe(prompts, generator=rng(), **STEPS).images[0], None]
    assert "it replaces" in result.reports[1].notes[-1]


def test_a_replacement_is_never_clean_and_its_seed_draws_it_again(pipe):
    """The flag lies between the first seed's signal and those of the seeds that replace it."""

    def signal(seed):
        call = prss.Guard(pipe, NEVER, lambda _: [], "none")
        return call(PROMPT, generator=rng(seed), num_inference_steps=2).reports[0].magnitude

    highest, *_ = sorted(range(12), key=signal, reverse=True)
    guard = prss.Guard(pipe, prss.Thresholds(0.9999 * signal(highest)), lambda _: [], "none")
    result = guard(PROMPT, generator=rng(highest), num_inference_steps=2)
    (report,) = result.reports
    assert (report.status, report.applied) == ("mitigated", "replacement")
    assert (
        result.images == pipe(PROMPT, generator=rng(report.seed_used), num_inference_steps=2).images
    )


@pytest.mark.long
@pytest.mark.parametrize(("choice", "status"), [((), 3), (("warn",), 0), (("ignore",), 0)])
def test_generate_writes_an_unresolved_image_only_if_told_to(tmp_path, choice, status):
    usual = "generate", PLANT, "--model", "testbed", "--method", "none", "--out", tmp_path
    shown = run(*usual, *["--on-unresolved"] * len(choice), *choice, status=status).stderr
    assert len(list(tmp_path.glob("*.png"))) == len(choice)
    assert ("Warning" in shown) == (choice != ("ignore",))
    run(*usual, "--resume", status=3)


def test_only_the_admin_key_gets_the_details(model, folder):
    shutil.copy(FIRST, folder / "case-17.png")
    known = prss.References(folder, "backdrop")
    with serving(model, references=known, access=ACCESS, brief=True) as address:
        told = [post(address, PLANT, key=key, **QUICK).text for key in ("ann", "root")]
    assert [("case-17" in text, "limit" in text) for text in told] == [(False, False), (True, True)]


def test_a_link_dies_with_its_pictures_takedown(model, folder):
    known = prss.References(folder, "backdrop", threshold=0.999)
    with serving(model, references=known, access=ACCESS) as address:
        replies = (
            post(address, x, key="ann", response_format="url", **QUICK) for x in ORDINARY[:2]
        )
        links = [reply.json()["data"][0]["url"] for reply in replies]
        content = requests.get(links[0], timeout=60).content
        assert admin(address, "POST", "references", data=content).ok
        assert [requests.get(x, timeout=60).status_code for x in links] == [404, 200]
    # With no other log, it is logged in the folder.
    assert [x["event"] for x in json_lines(folder / ".takedowns.jsonl")] == ["takedown"]


def test_a_takedown_holds_for_a_request_that_was_already_waiting(model, folder):
    known = prss.References(folder, "backdrop", threshold=0.999)
    with serving(model, references=known) as address, ThreadPoolExecutor(1) as pool:
        first = decoded(post(address, ORDINARY[0], **QUICK).json()["data"][0]["b64_json"])
        with model.host.holding():
            waiting = pool.submit(post, address, ORDINARY[0], **QUICK)
            wait_until(lambda: accepted(address) == 1)
            first.save(folder / "late.png")
        assert waiting.result().json()["data"][0]["prss"]["status"] == "mitigated"


def test_a_scan_of_several_pages_is_refused(folder):
    read_image(FIRST).save(folder / "scan.tif", save_all=True, append_images=[read_image(SECOND)])
    with pytest.raises(prss.InputError, match="several pages"):
        prss.References(folder, "backdrop")


def test_compare_shows_neither_a_takedown_nor_its_copy(model, folder):
    shutil.copy(FIRST, folder)
    known = prss.References(folder, "backdrop")
    with serving(model, references=known, compare=True, compare_with=known) as address:
        copied, other = (
            post(address, x, "?compare=1", **QUICK).json() for x in (PLANT, ORDINARY[0])
        )
    assert copied["data"][0]["unguarded"] == {"withheld": True}
    assert other["data"][0]["unguarded"].keys() == {"b64_json"}


@pytest.mark.parametrize("name", [FIRST.name, "letter.pdf", "more.7z", "cut.zip", "scan"])
def test_a_reference_that_cannot_be_read_stops_the_work_by_name(model, folder, name):
    for picture in (FIRST, SECOND):
        shutil.copy(picture, folder)
    for beside in ("a.txt", "a.npz", "Thumbs.db", "dataset.toml", "LICENSE"):
        (folder / beside).write_text("words")
    with serving(
        model, references=prss.References(folder, "backdrop"), access=ACCESS, brief=True
    ) as address:
        (folder / name).write_text("words")
        refused, public = post(address, PLANT, key="ann", **QUICK), health(address)
        assert (refused.status_code, public.status_code) == (503, 503)
        assert name not in refused.text + public.text and name in health(address, "root").text
        assert list(admin(address, "GET", "references").json()["unreadable"]) == [name]
        assert name in refusal("generate", PLANT, "--model", "testbed", "--references", folder)
        assert admin(address, "DELETE", f"references/{name}").ok
        assert health(address).ok


def test_a_folder_that_comes_back_empty_stops_the_work_also_after_a_restart(folder):
    (inner := folder / "mount").mkdir()
    shutil.copy(SECOND, folder)
    shutil.copy(FIRST, inner)
    known = prss.References(folder, "backdrop")
    (inner / FIRST.name).unlink()
    (inner / "lost+found").mkdir()
    for work in (known.refresh, known.refresh, lambda: prss.References(folder, "backdrop")):
        with pytest.raises(prss.InputError, match="mount held references"):
            work()
    (inner / ".lifted").mkdir()
    known.refresh()
    assert len(known.paths) == 1


def test_a_zip_among_the_references_blocks_its_pictures(folder):
    with zipfile.ZipFile(archive := folder / "claim.zip", "w") as packed:
        packed.write(FIRST, ".evidence/attachment.bin")
        packed.writestr("__MACOSX/evidence/._1.png", "junk")
    for given in (folder, [archive]):
        known = prss.References(given, "backdrop")
        assert known.nearest([read_image(FIRST)])[0].similarity > 0.99
        known.remove(archive)
        assert known.paths == []


def test_what_cannot_be_logged_does_not_happen_and_health_says_so(model, folder, tmp_path):
    (logs := tmp_path / "logs").mkdir()
    settings = {"references": prss.References(folder, "backdrop"), "access": ACCESS}
    with serving(model, log=DecisionLog(logs / "log"), **settings) as address:
        shutil.rmtree(logs)
        assert list(health(address).json()["faults"]) == ["log"]
        replies = [post(address, ORDINARY[0], key="ann", steps=2)]
        replies.append(admin(address, "POST", "references", data=FIRST.read_bytes()))
        assert [x.status_code for x in replies] == [503, 503] and not any(folder.iterdir())
        assert not any(str(tmp_path) in x.text or "req_" in f"{x.text}{x.headers}" for x in replies)
        logs.mkdir()
        assert health(address).ok


def test_every_request_id_that_a_client_sees_is_in_the_log(model, tmp_path):
    with serving(
        model, method="none", access=ACCESS, log=DecisionLog(log := tmp_path / "log")
    ) as address:
        replies = [post(address, ORDINARY[0], key=key, steps=2) for key in ("ann", "eve")]
        replies += [post(address, PLANT, key="ann", **x) for x in ({}, {"n": 99}, {"size": "8x8"})]
        replies += [admin(address, "GET", "references"), health(address)]
        replies += [
            requests.get(f"{address}/{x}", timeout=60) for x in ("v1/none", "v1/images/files/a")
        ]
    seen = {x.headers.get("x-request-id") for x in replies} | {
        x.json().get("request_id") for x in replies
    }
    assert seen - {None} == {line["request_id"] for line in json_lines(log)}
    assert len(seen - {None}) == 5


def test_a_fault_of_the_servers_own_is_not_blamed_on_the_client(model, monkeypatch):
    with serving(model) as address:
        monkeypatch.setattr(DiffusersHost, "run", lambda *_: int("a secret"))
        reply = post(address, ORDINARY[0], steps=2)
    assert (reply.status_code, "secret" in reply.text) == (500, False)


def test_what_the_pipeline_refuses_is_the_callers_fault(pipe):
    with pytest.raises(prss.InputError, match="divisible by 8"):
        prss.Guard(pipe, NEVER, method="prss")(PROMPT, width=12, height=12)


def test_an_edit_may_be_json_and_have_16_bits(model, tmp_path):
    grey, means = np.array(read_image(PLANTS[3].images[0]).convert("L")), []

    def edit(image):
        fields = {"prompt": "a red bag", "seed": 1, "strength": 0.2, "images": [image]}
        return requests.post(f"{address}/v1/images/edits", json=fields, timeout=120)

    with serving(model, return_unresolved=True) as address:
        for pixels in (grey, grey.astype("uint16") * 257):
            Image.fromarray(pixels).save(path := tmp_path / "a.png")
            reply = edit(
                {
                    "image_url": "data:image/png;base64,"
                    + base64.b64encode(path.read_bytes()).decode()
                }
            )
            means.append(np.mean(decoded(reply.json()["data"][0]["b64_json"])))
        for other in ({"image_url": f"{address}/health"}, {"file_id": "file-1"}):
            assert "data URL" in edit(other).json()["error"]["message"]
    assert means[0] == means[1] and abs(means[0] - grey.mean()) < 30


def test_a_full_disk_while_indexing_is_one_line(folder, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    shutil.copy(FIRST, folder)
    monkeypatch.setattr(Path, "write_bytes", full)
    line = refusal("generate", PLANT, "--model", "testbed", "--references", folder)
    assert "No space left" in line and "indexes" in line


def test_steering_holds_its_references_at_the_runs_size(model, folder, monkeypatch):
    Image.new("RGB", (2000, 1500), "red").save(folder / "large.png")
    sizes = []
    monkeypatch.setattr(
        "prss.hosts.diffusers.codec.Codec.encode", lambda _, x, like: sizes.append(x[0].size)
    )
    model.host.latents_of(model._sample, [folder / "large.png"], torch.zeros(1))
    assert sizes == [(32, 32)]
