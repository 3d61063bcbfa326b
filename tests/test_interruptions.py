"""Full disks, kills, and two commands at once."""

import errno
import os
import resource
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from commands import ORDINARY, json_lines, refusal, run
from servers import BIN

GENERATE = "generate", "--model", "testbed", "--prompts", "prompts.txt", "--method", "prss"
SCAN = "scan", "prompts.txt", "--model", "testbed", "--batch-size", "1"


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("prompts.txt").write_text("\n".join(ORDINARY[:3]))


@contextmanager
def files_up_to(size):
    """Python ignores SIGXFSZ, so a longer write fails as it does on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def assert_one_image_and_line_a_prompt():
    reports = sorted(Path("prss-output").glob("report*"))
    lines = [line for path in reports for line in json_lines(path)]
    assert sorted(line["prompt"] for line in lines) == sorted(ORDINARY[:3])
    assert sorted(line["file"] for line in lines) == sorted(x.name for x in Path().rglob("*.png"))


@pytest.mark.long
@pytest.mark.parametrize(("room", "named"), [(1000, "00000.png"), (3500, "report.jsonl")])
def test_a_failed_write_names_its_file_and_resumes_cleanly(room, named):
    with files_up_to(room):
        message = refusal(*GENERATE)
    assert named in message
    assert os.strerror(errno.EFBIG) in message
    run(*GENERATE, "--resume")
    assert_one_image_and_line_a_prompt()


@pytest.mark.parametrize("cut_image", [False, True])
def test_what_a_kill_leaves_of_the_last_image_is_not_doubled(cut_image):
    run(*GENERATE)
    report, image = Path("prss-output/report.jsonl"), Path("prss-output/00002.png")
    report.write_bytes(report.read_bytes()[:-50])
    if cut_image:
        image.write_bytes(image.read_bytes()[:300])
    run(*GENERATE, "--resume")
    assert_one_image_and_line_a_prompt()


@pytest.mark.slow
def test_two_identical_scans_at_once_both_finish():
    Path("prompts.txt").write_text("\n".join(ORDINARY))
    scans = [subprocess.Popen([BIN / "prss", *SCAN], stderr=subprocess.PIPE) for _ in range(2)]
    errors = [scan.communicate()[1].decode() for scan in scans]
    # One that starts only after the other has finished is told so.
    assert all(not error.strip() or "scan.jsonl exists" in error for error in errors), errors
    assert [line["prompt"] for line in json_lines(Path("scan.jsonl"))] == ORDINARY
    assert sorted(map(str, Path().iterdir())) == ["prompts.txt", "scan.jsonl"]


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.slow
def test_a_scan_killed_as_it_writes_leaves_nothing_once_run_again(when):
    program = f"""
import os, pathlib, runpy
stock = pathlib.Path.replace
def replace(scratch, path):
    if path.name != "scan.jsonl" or {when == "after"}:
        stock(scratch, path)
    if path.name == "scan.jsonl":
        os.kill(os.getpid(), 9)
pathlib.Path.replace = replace
runpy.run_module("prss")
"""
    assert subprocess.run([sys.executable, "-c", program, *SCAN]).returncode == -9
    run(*SCAN, status=int(when == "after"))
    assert len(json_lines(Path("scan.jsonl"))) == 3
    assert sorted(map(str, Path().iterdir())) == ["prompts.txt", "scan.jsonl"]
