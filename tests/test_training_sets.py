"""Training sets as people lay them out, and never a silent all-clear."""

import json
import shutil
import tarfile
from contextlib import suppress
from pathlib import Path

import layouts
import numpy as np
import pyarrow
import pytest
from commands import refusal, run
from layouts import ALL, CASES, COPIED, ORDINARY
from PIL import Image, ImageOps
from tiny import picture

import prss
from prss.datasets.captions import Wording
from prss.datasets.images import read_image
from prss.datasets.training_sets import read_dataset

AUDIT = "audit", "--model", "testbed", "--images", 1, "--steps", 5, "--guidance", 2


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def audited(*arguments, status):
    shown = run(*AUDIT, *arguments, status=status).output
    return json.loads(Path("prss-audit/audit.json").read_text()), shown


def nearest_sample(name, given="set"):
    """An audit names a picture from its set's folder, which is the one given or lies near it."""
    for folder in (Path(given), Path(given).parent, *sorted(Path("set").rglob("*"))):
        with suppress(prss.InputError):
            pixels = np.asarray(read_image(folder / name), float)
            break
    return min(ALL, key=lambda sample: np.abs(pixels - np.asarray(sample.image)).sum()).name


@pytest.mark.sampled
@pytest.mark.parametrize("name", [name for name in CASES if name != "dreambooth"])
def test_each_layout_gives_its_known_copies(name):
    expected = [] if name == "clean" else sorted(sample.name for sample in COPIED)
    audit, _ = audited(*(given := CASES[name](Path("set").resolve())), status=4 if expected else 0)
    assert sorted(nearest_sample(x, given[0]) for x in audit["copied"]) == expected
    assert (audit["complete"], Path("prss-audit/duplicates.txt").read_text()) == (True, "")
    assert audit["training_images"] == (2 if name == "clean" else 4)


def test_a_set_with_no_captions_asks_for_its_prompt():
    CASES["dreambooth"](Path("set"))
    assert "--prompt" in refusal(*AUDIT, "set")
    audit, _ = audited("set", "--prompt", COPIED[0].caption, status=4)
    assert list(map(nearest_sample, audit["copied"])) == [COPIED[0].name]


def test_labels():
    table, _, images = CASES["label_n"](Path("n"))
    kinds = [item.kind for item in read_dataset(Path(table), Path(images)).items]
    assert kinds == ["ordinary", "ordinary", "global", "global"]
    CASES["label_unknown"](Path("set"))
    assert "'clothing'" in refusal(
        "evaluate", "--model", "testbed", "--dataset", "set", "--out", "x"
    )


def put(files):
    """A name with None gets a picture."""
    for number, (name, content) in enumerate(files.items()):
        (path := Path("set", name)).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            picture(number).save(path, "PNG")
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path("set").resolve()


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({"cut.png": "junk", "cut.txt": "a bag"}, "cut.png"),
        ({"raw.CR2": "junk", "raw.txt": "a bag"}, "raw.CR2"),
        ({"bare.png": None}, "bare.png"),
        ({"blank.png": None, "blank.txt": " \n"}, "blank.png"),
        ({"gone.txt": "a bag"}, "gone.txt"),
        ({"more.7z": "junk"}, "more.7z"),
        ({"b.tar": "junk"}, "b.tar"),
        ({"b.parquet": "junk"}, "b.parquet"),
        ({"b.jsonl": '{"text": "x", "file": "a.png"}\n{'}, "b.jsonl"),
        ({"metadata.csv": "file_name,text\ngone.png,a bag"}, "gone.png"),
        ({"b/metadata.csv": "file_name,text\nboot.png,a bag"}, "boot.png"),
        ({"notes.csv": "file_name,description\nboot.png,a red boot"}, "notes.csv"),
        ({"d.toml": "[[datasets]]\nsubsets = [{image_dir='.'}, {image_dir='/absent'}]"}, "d.toml"),
        ({"links.csv": "url,caption\nhttps://example.com/1.png,a bag"}, "links.csv"),
    ],
)
def test_whatever_went_unread_is_named_and_is_no_all_clear(files, named):
    CASES["clean"](Path("set"))
    audit, shown = audited(put(files), status=5)
    page = Path("prss-audit/report.html").read_text()
    assert (audit["complete"], audit["recommended"], named in shown, named in page) == (
        False,
        None,
        True,
        True,
    )
    assert "incomplete" in audit["verdict"]
    assert "clean" not in shown + json.dumps(audit["next_steps"])


def test_every_file_is_counted_with_its_reason():
    CASES["clean"](Path("set"))
    extras = {".DS_Store": "", "boot.npz": "", "README.txt": "hi", "boot-masklabel.png": None}
    audit, shown = audited(put(extras | {"config.json": "{}", "run.sh": "ls"}), status=0)
    assert "10 seen, 4 used, 6 skipped" in shown
    assert len({each["reason"] for each in audit["files"]["skipped"]}) == 6


def test_a_link_to_nothing_is_unread_and_a_loop_of_links_ends():
    root = put({"a.png": None, "a.txt": "x"})
    (root / "again").symlink_to(".")
    (root / "drive").symlink_to("/absent")
    dataset = read_dataset(root)
    assert (dataset.pictures, [(x.path.name, x.unread) for x in dataset.skipped]) == (
        [root / "a.png"],
        [("drive", True)],
    )


KOHYA = """[general]
caption_prefix = "ohwx,"
[[datasets]]
[[datasets.subsets]]
image_dir = 'img'
class_tokens = "dog"
"""
SECOND = "[[datasets.subsets]]\nimage_dir = '{}'\nclass_tokens = 'cat'"
TOOLKIT = """job: extension
config:
  process:
    - trigger_word: p3r
      datasets:
        - folder_path: img
"""
ONETRAINER = [
    {"path": "img", "text": {"prompt_source": "filename"}},
    {"path": "two", "text": {"prompt_source": "concept", "prompt_path": "all.txt"}},
    {"path": "off", "enabled": False, "text": {}},
]
TWO = {"img/a.png": None, "img/a.txt": "x", "img/b.png": None}


@pytest.mark.parametrize(
    ("files", "given", "wording", "expected"),
    [
        (TWO | {"d.toml": KOHYA}, "d.toml", {}, {"ohwx, x": "a", "ohwx, dog": "a b"}),
        (TWO | {"d.toml": KOHYA}, "", {}, {"ohwx, x": "a", "ohwx, dog": "a b"}),
        (TWO | {"c.yaml": TOOLKIT}, "c.yaml", {}, {"p3r x": "a", "p3r": "b"}),
        (
            {
                "img/red hat.png": None,
                "two/b.png": None,
                "all.txt": "x\ny",
                "c.json": json.dumps(ONETRAINER),
            },
            "c.json",
            {},
            {"red hat": "red hat", "x": "b", "y": "b"},
        ),
        (
            TWO | {"img/b.txt": "a [trigger] b"},
            "",
            {"trigger": "sks"},
            {"sks x": "a", "a sks b": "b"},
        ),
        (
            TWO | {"img/b.txt": "a [trigger]"},
            "",
            {"prompt": "sks dog"},
            {"x": "a", "sks dog": "a b", "a sks dog": "b"},
        ),
        (TWO, "", {"prompt": "sks"}, {"x": "a", "sks": "a b"}),
        (
            TWO | {"img/b.txt": "y"},
            "",
            {"prompt": "sks, [filewords]"},
            {"sks, x": "a", "sks, y": "b"},
        ),
        ({"10_sks/a.png": None, "10_sks/a.txt": "x"}, "", {}, {"x": "a", "sks": "a"}),
        ({"10_train/a.png": None, "10_test/b.png": None}, "", {}, {"train": "a", "test": "b"}),
        ({"hats/0.png": None, "masks/0.png": None}, "", {"prompt": "x"}, {"x": "0 0"}),
        ({"a.png": None, "a.md5": "9f3a"}, "", {"prompt": "x"}, {"x": "a"}),
        (
            {"a.png": None, "metadata.csv": "file_name,caption,text\na.png,x,y"},
            "",
            {},
            {"x": "a", "y": "a"},
        ),
        (
            {
                "img/a.png": None,
                "img/d.toml": KOHYA.replace("img", ".") + SECOND.format("../more"),
                "more/b.png": None,
            },
            "img",
            {},
            {"ohwx, dog": "a", "ohwx, cat": "b"},
        ),
        (
            {"img/a.png": None, "d.toml": KOHYA + SECOND.format("./img")},
            "d.toml",
            {},
            {"ohwx, dog": "a", "ohwx, cat": "a"},
        ),
        (
            {"a.png": None, "a.txt": "x", "empty.json": "", "sizes.json": "[[1, 2]]"}
            | {"scores.json": '{"a.png": 6.1}', "h.yml": "a: !!python/tuple [1]"},
            "",
            {},
            {"x": "a"},
        ),
        (TWO | {"img/default.txt": "d"}, "", {}, {"x": "a", "d": "b"}),
        (TWO | {"captions/b.txt": "y"}, "", {}, {"x": "a", "y": "b"}),
        (TWO | {"img/b.json": '{"caption": "y"}'}, "", {}, {"x": "a", "y": "b"}),
        (TWO | {"img/B.wd14": "y"}, "", {}, {"x": "a", "y": "b"}),
        ({"photo": None, "photo.txt": "x", "b.tga": None, "b.txt": "x"}, "", {}, {"x": "b photo"}),
        (
            {"a.png": None, "a.txt": "{p|q} ||| r"},
            "",
            {},
            {"{p|q} ||| r": "a", "p, r": "a", "q, r": "a"},
        ),
        ({"a.png": None, "a.txt": "x\ny"}, "", {}, {"x\ny": "a", "x": "a", "y": "a"}),
        (
            {"masks/a.png": None, "masks/a.txt": "x", "test/b.png": None, "test/b.txt": "y"},
            "",
            {},
            {"x": "a", "y": "b"},
        ),
        (
            {
                "img/a.png": None,
                "img/a.txt": "x",
                "masks/a.png": None,
                "img/_controls/a.depth.jpg": None,
            },
            "",
            {},
            {"x": "a"},
        ),
        (
            {
                "a.png": None,
                "e.png": None,
                "train.jsonl": '{"image": "a.png", "conditioning_image": "e.png", "text": "x"}',
            },
            "",
            {},
            {"x": "a"},
        ),
        (
            {"a.png": None, "m.json": '{"/old/a.png": {"caption": "x", "tags": "t"}}'},
            "",
            {},
            {"x": "a", "x, t": "a"},
        ),
        ({"a.png": None, "m.json": '{"a.png": ["x", "y"]}'}, "", {}, {"x": "a", "y": "a"}),
        (
            {"a.png": None, "metadata.csv": "file_name,label\na.png,dog"},
            "",
            {"prompt": "x"},
            {"x": "a"},
        ),
    ],
)
def test_captions_are_what_the_trainer_made_of_them(files, given, wording, expected):
    dataset = read_dataset(put(files) / given, wording=Wording(**wording, every_reading=True))
    assert {x.prompt: " ".join(path.stem for path in x.images) for x in dataset.items} == expected
    assert (dataset.uncaptioned, [x for x in dataset.skipped if x.unread]) == ([], [])


@pytest.mark.parametrize(
    ("files", "given", "cause"),
    [
        ({"a.png": None, "a.txt": "a [trigger]"}, "", "--trigger"),
        ({"a.png": None, "a.txt": "café".encode("cp1252")}, "", r"a\.txt is not UTF-8"),
        ({"b.tar": "junk"}, "b.tar", r"b\.tar"),
        ({"d.toml": KOHYA}, "d.toml", "isn't on this machine"),
        (TWO | {"d.toml": KOHYA + SECOND.format("/other/img")}, "d.toml", "/other/img, which"),
        ({"2024_photos/a.png": None}, "", "--prompt"),
        ({"notes.md": ""}, "", "no images"),
    ],
)
def test_a_set_that_cannot_be_read_is_refused_by_name(files, given, cause):
    with pytest.raises(prss.InputError, match=cause):
        read_dataset(put(files) / given)


def test_a_tar_that_ends_between_two_members_is_refused():
    CASES["webdataset"](root := Path("set"))
    with tarfile.open(root / "00000.tar") as archive:
        cut = archive.getmembers()[6].offset
    (root / "00000.tar").write_bytes((root / "00000.tar").read_bytes()[:cut])
    with pytest.raises(prss.InputError, match="cut short"):
        read_dataset(root)


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_is_read_as_its_folder_would_be(kind):
    CASES["kohya_folders"](Path("set"))
    dataset = read_dataset(Path(shutil.make_archive("packed", kind, "set")))
    found = {item.prompt: nearest_sample(item.images[0]) for item in dataset.items}
    assert found == {sample.caption: sample.name for sample in ALL}


@pytest.mark.parametrize("suffix", [".arrow", ".parquet"])
def test_pictures_in_a_table_are_read_in_any_order_and_a_test_split_is_left_out(suffix):
    samples = [ALL[number % 4] for number in range(700)]
    rows = [
        {"image": {"bytes": layouts._encode(x.image), "path": "x.png"}, "text": x.caption}
        for x in samples
    ]
    (root := Path("set")).mkdir()
    for split, table in {"train": rows, "test": rows[:1]}.items():
        path, table = root / f"{split}-00000-of-00001{suffix}", pyarrow.Table.from_pylist(table)
        if suffix == ".parquet":
            pyarrow.parquet.write_table(table, path, row_group_size=300)
        else:
            with pyarrow.ipc.new_stream(str(path), table.schema) as writer:
                writer.write_table(table)
    dataset = read_dataset(root)
    assert (len(dataset.pictures), dataset.skipped[0].reason) == (700, "in a held-out split")
    for item, sample in zip(dataset.items, ALL, strict=True):
        assert {nearest_sample(item.images[at]) for at in (170, 0, 1, 80, 75, 174)} == {sample.name}


@pytest.mark.parametrize("suffix", [".tiff", ".gif", ".jp2", ".ppm", ".jfif", ".qoi"])
def test_other_formats(suffix):
    ORDINARY[0].image.save(Path(put({"a.txt": "x"}), f"a{suffix}"))
    assert nearest_sample(read_dataset(Path("set")).pictures[0]) == ORDINARY[0].name


@pytest.mark.parametrize("suffix", [".jpg", ".tiff", ".webp", ".avif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_pictures_are_turned_as_pillow_turns_them(suffix, orientation):
    (exif := Image.Exif())[274] = orientation
    picture().resize((32, 16)).save(path := Path(f"a{suffix}"), exif=exif)
    assert np.array_equal(read_image(path), ImageOps.exif_transpose(Image.open(path)))


@pytest.mark.parametrize("bare", [0, 1])
def test_a_json_row_with_no_caption_key_is_an_uncaptioned_picture(bare):
    Path("set").mkdir()
    rows = [{"file_name": f"{n}.png"} | ({} if n == bare else {"text": "a dog"}) for n in (0, 1)]
    for row in rows:
        picture().save(Path("set", row["file_name"]))
    Path("set/captions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    dataset = read_dataset(Path("set"))
    assert [(x.prompt, len(x.images)) for x in dataset.items] == [("a dog", 1)]
    assert [path.name for path in dataset.uncaptioned] == [f"{bare}.png"]


def test_a_captions_blank_lines_make_no_second_prompt():
    assert Wording(every_reading=True).prompts(Path("a.png"), ["a dog\n   "]) == ["a dog"]


def test_other_commands_take_a_caption_as_it_stands():
    dataset = read_dataset(put({"10_sks/a.png": None, "10_sks/a.txt": "{x|y}\nz"}))
    assert [item.prompt for item in dataset.items] == ["{x|y}\nz"]


def test_a_caption_that_was_guessed_is_named():
    _, shown = audited(put({"10_photos/a.png": None}), status=0)
    assert "guessed from 10_photos" in shown


@pytest.mark.parametrize("change", ["turned", "transparent"])
def test_a_picture_is_matched_as_stored_and_as_shown(change):
    stored, (exif := Image.Exif())[274] = COPIED[0].image.copy(), 6 if change == "turned" else 1
    if change == "transparent":
        stored.putalpha(
            Image.linear_gradient("L").resize(stored.size).point(lambda x: x > 99 and 255)
        )
    stored.save(put({"a.txt": "x"}) / "a.png", exif=exif)
    for known in (prss.References("set", "backdrop") for _ in ("built", "opened")):
        readings = [COPIED[0].image, read_image(Path("set/a.png"))]
        assert [match.similarity > 0.99 for match in known.nearest(readings)] == [True, True]
        assert known.descriptor.embed(readings).prod(0).sum() < 0.8
        assert np.array_equal(known.compare(readings[0], known.paths[0])[0], readings[0])


def test_every_picture_of_a_row_is_read_but_for_its_mask():
    cells = [{"bytes": layouts._encode(x.image), "path": None} for x in ALL]
    row = dict(zip(["source", "mask", "target"], [cells[0], cells[1], cells[2:]], strict=True))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row | {"text": "x"}]), "a.parquet")
    found = map(nearest_sample, read_dataset(Path("a.parquet")).pictures)
    assert list(found) == [ALL[at].name for at in (0, 2, 3)]


def test_of_a_picture_and_a_link_to_it_the_link_is_the_one_to_remove():
    root = put({"originals/a.png": None})
    (root / "a.png").symlink_to("originals/a.png")
    audited(root, "--prompt", "x", status=0)
    assert Path("prss-audit/duplicates.txt").read_text() == "a.png\n"


def test_an_audit_that_began_with_fewer_readings_resumes_and_says_so(monkeypatch):
    root = put({"a.png": None, "a.txt": "x\ny"})
    with monkeypatch.context() as patched:
        patched.setattr("prss.datasets.captions._forms", lambda caption: [caption])
        audited(root, status=0)
    assert "fewer readings" in audited(root, status=5)[1]
