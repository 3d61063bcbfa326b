"""`prss check`, on real photographs, and its page in a real browser."""

import base64
import csv
import io
import json
import re
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from commands import refusal, run
from layouts import CASES, COPIED
from photos import PHOTOS, redrawn
from PIL import Image, ImageOps

import prss
from prss.copies.references import References

CHINA, FLOWER, PORTRAIT = PHOTOS.values()
NEW = PORTRAIT.crop((0, 300, 512, 600))


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    (folder := tmp_path / "Anna Client").mkdir()
    monkeypatch.chdir(folder)
    return folder


def save(path, picture, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    picture.save(path, compress_level=1, **options)


def sample(step, number=0):
    return f"samples/dog_{step:06}_{number:02}_20260105095900_7.png"


@pytest.fixture
def project():
    save("pictures/china.jpg", CHINA, comment="by Anna"), save("pictures/=flower.png", FLOWER)
    save("pictures/unused.png", PORTRAIT.crop((150, 0, 400, 250)))
    drawn = {100: NEW, 200: NEW, 300: redrawn(FLOWER), 400: ImageOps.fit(CHINA, (512, 512))}
    for step, picture in drawn.items():
        save(sample(step), picture), save(sample(step, 1), ImageOps.mirror(NEW))


def embedded(page):
    found = re.findall(r'src="data:image/\w+;base64,([^"]+)" alt="([^"]+)"', page)
    return [(base64.b64decode(content), alt) for content, alt in found]


@pytest.mark.long
def test_the_command_says_where_copying_starts_on_a_page_that_can_be_sent(project, home, browser):
    shown = run("check", home / "samples", "--against", home / "pictures", status=4).output
    assert "Copying starts at step 400, and step 300 is the last without a copy." in shown
    assert "Close images start at step 300, and step 200 is the last without any." in shown
    stored = json.loads(Path("prss-check/check.json").read_text())
    assert (stored["copied"], stored["close"]) == (["china.jpg"], ["=flower.png"])
    with Path("prss-check/check.csv").open(encoding="utf-8-sig") as file:
        found = [(x["group"], x["verdict"], x["reference"]) for x in csv.DictReader(file)]
    assert [x for x in found if x[1] != "new"] == [
        ("step 300", "close", "'=flower.png"),
        ("step 400", "copy", "china.jpg"),
    ]
    images = embedded(Path("prss-check/report.html").read_text())
    for content in [x.read_bytes() for x in Path("prss-check").iterdir()] + [x for x, _ in images]:
        assert b"Anna" not in content
    assert [alt for _, alt in images].count("training picture") == 2

    for width in (390, 1280):
        page = browser.new_page(viewport={"width": width, "height": 800})
        page.goto((home / "prss-check/report.html").as_uri())
        assert page.inner_text(".verdict.copies h2").startswith("Don't publish yet: 1 of 8 samples")
        assert page.locator("h3").all_inner_texts() == [f"step {x}00" for x in range(1, 5)]
        assert (
            page.evaluate("[...document.images].filter(image => image.naturalWidth).length") == 10
        )
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        ours, theirs = (x.bounding_box() for x in page.locator("figure.copy img").all())
        assert ours["y"] == theirs["y"] and ours["width"] > 120

    prss.check("samples", against="pictures", out="hidden", hide_pictures=True)
    images = embedded(Path("hidden/report.html").read_text())
    assert {alt for _, alt in images} == {"generated image"}
    assert sorted(Image.open(io.BytesIO(x)).width <= 4 for x, _ in images) == [0] * 6 + [1] * 2


def test_only_a_whole_reading_with_no_finding_is_an_all_clear(project):
    def tone(*files, status):
        shutil.rmtree("prss-check", ignore_errors=True)
        run("check", *files, "--against", "pictures", status=status)
        return re.search(r'"verdict (\w+)"', Path("prss-check/report.html").read_text())[1]

    assert (tone(sample(100), status=0), tone(sample(300), status=5)) == ("clear", "open")
    save("black.png", Image.new("RGB", (99, 99))), save("grid-0001.png", NEW)
    save("moving.gif", NEW, save_all=True, append_images=[CHINA.resize(NEW.size)])
    Path("cut.png").write_bytes(Path(sample(400)).read_bytes()[:9000])
    Path("film.mp4").write_text("frames")
    for unread in ("black.png", "grid-0001.png", "moving.gif", "cut.png", "film.mp4"):
        found = prss.check([sample(100), unread], against="pictures")
        assert not found.complete and unread in found.problems[0]
    Path("pictures/lost.jpg").write_text("junk")
    assert tone(sample(100), status=5) == "open"


def test_a_second_run_neither_judges_again_nor_takes_a_finding_back(project, monkeypatch):
    first = prss.check("samples", against="pictures", out="samples/report")
    monkeypatch.setattr(References, "nearest", None)
    assert prss.check("samples", against="pictures", out="samples/report").rows == first.rows
    Path(sample(300)).unlink(), Path(sample(400)).unlink()
    later = prss.check("samples", against="pictures", out="samples/report")
    assert not later.complete and "earlier/1/report.html" in later.next_steps[0]
    assert "publish yet" in Path("samples/report/earlier/1/report.html").read_text()


def test_nor_does_a_run_for_duplicates_or_one_that_finds_a_namesake(project):
    save("pictures/more/china.jpg", NEW)
    for out, arguments in (("a", ["pictures"]), ("b", [sample(100), "pictures"])):
        prss.check(sample(400), against="pictures", out=out)
        assert "earlier/1/report.html" in prss.check(*arguments, out=out).problems[0]


@pytest.mark.parametrize(("columns", "rows", "gap"), [(2, 2, 0), (4, 3, 10)])
def test_a_copy_in_one_cell_of_a_sheet_is_found(project, columns, rows, gap):
    sheet = Image.new("RGB", ((side := 384 + gap) * columns, side * rows), "white")
    for at in range(columns * rows):
        cell = ImageOps.fit(CHINA if at == 3 else NEW.rotate(90 * at), (384, 384))
        sheet.paste(cell, (at % columns * side, at // columns * side))
    save("sheets/ComfyUI_00001_.png", sheet), save("sheets/.old/a.png", NEW)
    found = prss.check("sheets", against="pictures")
    assert ([x.name for x in found.copied], found.files.reasons) == (["china.jpg"], [("hidden", 1)])


def test_following_never_judges_a_file_that_is_still_being_written(monkeypatch):
    save("pictures/china.png", CHINA)
    CHINA.save(buffer := io.BytesIO(), "JPEG")
    whole, path = buffer.getvalue(), Path("samples/1767607140000__000000200_0.jpg")
    half = whole[: len(whole) // 8]
    # Each lasts for two polls: a slow disk, and then one that sets the room aside first.
    trainer = [
        lambda: save("samples/1767607130000__000000100_0.jpg", NEW),
        lambda: path.write_bytes(half),
        lambda: path.write_bytes(half.ljust(len(whole), b"\0")),
        lambda: path.write_bytes(whole),
    ]
    polls = iter([x for act in trainer for x in (act, list)])

    def sleep(_):
        if (act := next(polls, None)) is None:
            raise KeyboardInterrupt
        act()

    monkeypatch.setattr("prss.workflows.check.run.sleep", sleep)
    seen = []
    last = prss.check("samples", against="pictures", follow=seen.append)
    assert [[x.verdict for x in each.rows] for each in seen] == [["new"], ["new", "copy"]]
    assert (last.complete, last.onsets[0].last_without.number) == (True, 100)

    # The last verdict is against the set as it is by then.
    polls = iter([list, lambda: save("pictures/late.png", NEW)])
    shown = run("check", "samples", "--against", "pictures", "--follow", status=4).output
    assert f"{path.name} is a copy of china.png." in shown and "2 of 2 samples copied" in shown


def test_of_duplicates_the_best_file_is_kept():
    save("set/a small one.png", CHINA.resize((256, 171))), save("set/original.jpg", CHINA)
    save("set/mirrored.jpg", ImageOps.mirror(CHINA).resize((500, 333)))
    save("set/flower.png", FLOWER), save("set/like the flower.png", redrawn(FLOWER))
    save("set/portrait.png", PORTRAIT)
    (group,) = prss.check("set").duplicates
    assert [x.name for x in group] == ["original.jpg", "mirrored.jpg", "a small one.png"]
    assert "Of 6 pictures, 2 repeat another." in run("check", "set", status=4).output
    assert Path("prss-duplicates/duplicates.txt").read_text() == "mirrored.jpg\na small one.png\n"
    page = Path("prss-duplicates/report.html").read_text()
    assert len(embedded(page)) == 5 and "portrait" not in page
    ImageOps.crop(CHINA, 50).resize((810, 490)).save("set/an enlarged crop.png")
    assert prss.check("set").duplicates[0][0].name == "original.jpg"
    run("check", "set/portrait.png", "--out", "one")
    assert prss.check("set/portrait.png").rows[0].reference is None


def test_archives_lists_and_pictures_in_memory(project):
    with zipfile.ZipFile("samples.zip", "w") as archive:
        archive.write(sample(400), "step-400/a.png")
    (row,) = prss.check("samples.zip", against=[Path("pictures/china.jpg")]).rows
    assert (row.group, row.verdict, row.reference.name) == ("step-400", "copy", "china.jpg")
    found = prss.check([NEW, FLOWER], against=[CHINA, FLOWER])
    assert ([x.verdict for x in found.rows], found.copied[0].name) == (["new", "copy"], "1.png")


def test_one_folder_inside_the_other_is_not_compared_with_itself(project):
    for images, against in (("samples", "."), (".", "pictures")):
        found = prss.check(images, against=against, descriptor="backdrop")
        assert (len(found.rows), found.files.used) == (8, 11)


@pytest.mark.parametrize("name", [name for name in CASES if name != "clean"])
def test_every_layout_that_the_audit_reads(name):
    given, *more = CASES[name](Path("set").resolve())
    images = more[more.index("--references") + 1] if "--references" in more else None
    drawn = [x.image for x in COPIED]
    found = prss.check(drawn, against=given, references=images, descriptor="backdrop")
    assert found.complete and np.all([x.verdict == "copy" for x in found.rows])


def test_slips_are_named_before_any_model_loads(project, monkeypatch):
    monkeypatch.setattr(References, "__init__", None)
    Path("empty").mkdir(), save("taken/a.png", NEW)
    for arguments, cause in [
        ("nowhere --against pictures", "no file or folder 'nowhere'"),
        ("empty --against pictures", "holds no samples"),
        ("samples --against empty", "holds no images"),
        ("pictures --against pictures", "given twice"),
        ("samples --against pictures/china.jpg pictures/unused.png", "one argument too many"),
        ("samples --follow", "--against"),
        ("samples --against pictures --out taken", "holds other files"),
        ("samples --against pictures --out pictures", "holds the pictures"),
    ]:
        assert cause in refusal("check", *arguments.split())
