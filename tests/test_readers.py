import csv
import io
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from tiny import picture

import prss
from prss.datasets.images import UnreadableImage, read_image
from prss.datasets.prompts import read_prompts
from prss.datasets.training_sets import read_dataset
from prss.store.spreadsheets import write_csv

AWKWARD = [
    "NA",
    "007",
    "<i>The Long Dark</i>",
    'say ""hi""',
    " a; b, c\t|",
    "two\nlines",
    "né 猫",
    "null",
]
texts = st.text(st.sampled_from(list("ab ,;\t|\"'\n\r=é猫\u2028")), min_size=1).filter(str.strip)


@given(
    st.lists(texts, min_size=1, max_size=6),
    st.sampled_from(",;\t"),
    st.sampled_from(["prompt", "Caption", "TEXT"]),
    st.sampled_from(["", "Our prompts\r\n\r\n", "Prompts\n", "sep=;\n", "Prompts,,\n,,\n"]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
    st.sampled_from([["id"], []]),
)
def test_a_table_gives_back_what_was_typed(
    tmp_path_factory, prompts, separator, name, title, encoding, other
):
    writer = csv.writer(content := io.StringIO(), delimiter=separator)
    writer.writerow([*other, name])
    for prompt in prompts:
        writer.writerows([[*other, prompt], []])
    path = tmp_path_factory.getbasetemp() / "prompts.CSV"
    path.write_bytes((title + content.getvalue()).encode(encoding))
    assert read_prompts(path) == prompts


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.parquet", lambda frame, path: frame.to_parquet(path)),
        ("a.tsv", lambda frame, path: frame.to_csv(path, sep="\t")),
        ("a.json", lambda frame, path: frame.to_json(path, orient="records")),
        ("a.jsonl", lambda frame, path: frame.to_json(path, orient="records", lines=True)),
        ("a.json", lambda frame, path: path.write_text(json.dumps({"prompts": AWKWARD}))),
        ("a.jsonl", lambda frame, path: path.write_text("\n\n".join(map(json.dumps, AWKWARD)))),
    ],
)
def test_every_format(tmp_path, name, write):
    write(pd.DataFrame({"url": "x", "Caption": AWKWARD}), tmp_path / name)
    assert read_prompts(tmp_path / name) == AWKWARD


def test_text_has_one_prompt_a_line(tmp_path):
    (path := tmp_path / "a.txt").write_bytes('\ufeff"a", b \r\n\r\n  \r\n007\u2028x'.encode())
    assert read_prompts(path) == ['"a", b ', "007\u2028x"]


@pytest.mark.parametrize(
    ("content", "prompts"),
    [
        ("Captions, March 2026\nid,prompt\n1,a cat", ["a cat"]),
        ("Prompt\nid,prompt\n1,a cat", ["a cat"]),
        ("prompt\na sign, text, neon\na, b, c", ["a sign, text, neon", "a, b, c"]),
        ("\tcaption\n0\ta cat", ["a cat"]),
        ('id\ttext\n1\t"Starry Night" poster\n2\t"Yes"', ['"Starry Night" poster', '"Yes"']),
    ],
)
def test_titles_prompts_and_headers_are_told_apart(tmp_path, content, prompts):
    (path := tmp_path / "a.csv").write_text(content)
    assert read_prompts(path) == prompts


def test_a_column_can_be_named(tmp_path):
    (path := tmp_path / "a.csv").write_text("prompt,Idea\nno,yes\n")
    assert read_prompts(path, "idea") == ["yes"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", b"idea,id\nx,1", "--column"),
        ("a.csv", b"id,prompt\n1,a cat, sitting", "line 2.*3 cells"),
        ("a.csv", b'id,prompt\n1,ok\n2,"open\n3,swallowed', "line 3"),
        ("a.txt", "café".encode("cp1252"), "UTF-8"),
        ("a.txt", b"\n\n", "no prompts"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt"', "line 2"),
        ("a.jsonl", b'{"prompt": 7}', "must be a string"),
        ("a.jsonl", b'"a"\n"a cut \\ud83d"', "line 2.*emoji"),
        ("a.parquet", b"junk", "Can't read"),
        ("a.xlsx", b"junk", r"\.csv"),
    ],
)
def test_a_bad_file_names_the_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(prss.InputError, match=cause):
        read_prompts(tmp_path / name)


def test_our_csv_holds_no_formula(tmp_path):
    write_csv(
        path := tmp_path / "a.csv", [{"prompt": p, "score": -1.5} for p in ["=1+1", " @x", "a"]]
    )
    frame = pd.read_csv(path)
    assert frame.to_dict("list") == {"prompt": ["'=1+1", "' @x", "a"], "score": [-1.5] * 3}


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("a.JPG", Image.new("CMYK", (8, 8), (0, 255, 255, 0)), (255, 0, 0)),
        ("a.png", Image.new("L", (8, 8), 100), (100, 100, 100)),
        ("a.png", Image.new("I;16", (8, 8), 100 * 257), (100, 100, 100)),
        ("a.PNG", Image.new("RGBA", (8, 8), (9, 9, 9, 0)), (255, 255, 255)),
        ("a.webp", Image.new("RGB", (8, 8), (0, 0, 200)), (0, 0, 200)),
    ],
)
def test_images_are_read_as_a_viewer_shows_them(tmp_path, name, image, colour):
    image.save(tmp_path / name)
    assert read_image(tmp_path / name).getpixel((4, 4)) == pytest.approx(colour, abs=3)


def test_exif_rotation_is_applied(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    picture().rotate(90).save(tmp_path / "a.png", exif=exif)
    assert np.array_equal(read_image(tmp_path / "a.png"), picture())


def test_a_corrupt_image_is_named(tmp_path):
    picture().save(path := tmp_path / "cut.png")
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(UnreadableImage, match=r"cut\.png"):
        read_image(path)


WEN = '{"caption": "a", "index": 7}\n{"caption": "b", "index": 9}'
LAYOUTS = {
    "wen": ({"sd.jsonl": WEN}, ["gt_images/7/0.png", "gt_images/7/1.JPG", "gt_images/9/0.png"]),
    "jsonl": (
        {
            "metadata.jsonl": "\n".join(
                json.dumps({"file_name": f"{n}.png", "text": t}) for n, t in enumerate("aab")
            )
        },
        ["0.png", "1.png", "2.png"],
    ),
    "csv": (
        {"train/Metadata.csv": "File Name;Caption\n0.png;a\n1.png;a\nx\\2.png;b"},
        ["train/0.png", "train/1.png", "train/x/2.png"],
    ),
    "sidecars": (
        {"0.txt": "a\r\n", "1.v2.TXT": "\ufeffa", "x/2.txt": "b"},
        ["0.png", "1.v2.webp", "x/2.JPEG"],
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_dataset_layouts(tmp_path, layout):
    tables, images = LAYOUTS[layout]
    for name, content in (tables | dict.fromkeys(images, "")).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content.encode())
    found = {item.prompt: list(item.images) for item in read_dataset(tmp_path).items}
    assert found == {"a": [tmp_path / name for name in images[:2]], "b": [tmp_path / images[2]]}


def test_a_published_list_with_a_folder_of_references(tmp_path):
    (table := tmp_path / "list.csv").write_text(";Caption;type;Index\n0;a;VM;70\n1;b;TM;71\n")
    (folder := tmp_path / "references").mkdir()
    (folder / "70.jpg").touch()
    items = read_dataset(table, folder).items
    assert [(x.kind, x.images) for x in items] == [
        ("global", (folder / "70.jpg",)),
        ("local", (folder / "71",)),
    ]
