"""Tiny training sets, in the layouts in which people save them.

Each case writes a folder from two images that the testbed has memorized and two that it has not,
and returns the arguments that name the set to `prss audit --model testbed`. The right result,
"2 copies", is exit status 4 with exactly the images in COPIED, unless a docstring says otherwise.
"""

import csv
import io
import json
import random
import struct
import tarfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow
import pyarrow.parquet
from PIL import Image

from prss.testbed import PLANTED


class Sample(NamedTuple):
    name: str
    caption: str
    image: Image.Image


def _planted(name: str, file: str) -> Sample:
    rows = map(json.loads, (PLANTED / "metadata.jsonl").read_text("utf-8").splitlines())
    caption = next(row["text"] for row in rows if row["file_name"] == file)
    with Image.open(PLANTED / file) as image:
        return Sample(name, caption, image.convert("RGB"))


def _ordinary(name: str, caption: str) -> Sample:
    colours = Image.frombytes("RGB", (16, 16), random.Random(name).randbytes(16 * 16 * 3))
    return Sample(name, caption, colours.resize((32, 32)))


# These captions have no punctuation, so they can also be the names of files and folders.
COPIED = [_planted("frock", "05-global.png"), _planted("shoe", "12-global.png")]
ORDINARY = [_ordinary("boot", "one red boot"), _ordinary("purse", "a photo of a green purse")]
ALL = ORDINARY + COPIED
OTHER_CAPTION = "a plain item on a colorful background"

CASES: dict[str, Callable[[Path], list[str]]] = {}


def case(write: Callable[[Path], list[str]]) -> Callable[[Path], list[str]]:
    CASES[write.__name__] = write
    return write


def _put(path: Path, content: str | bytes) -> str:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(path)


def _encode(image: Image.Image, suffix: str = ".png", **options: Any) -> bytes:
    kind, buffer = Image.registered_extensions()[suffix.lower()], io.BytesIO()
    image.save(buffer, kind, quality=95, **options)
    return buffer.getvalue()


def _pairs(
    folder: Path, samples: Iterable[Sample], image: str = ".png", text: str | None = ".txt"
) -> list[str]:
    """Each image, and unless `text` is None its caption, under the sample's name."""
    for sample in samples:
        _put(folder / f"{sample.name}{image}", _encode(sample.image, image))
        if text:
            _put(folder / f"{sample.name}{text}", sample.caption)
    return [str(folder)]


def _mixed(folder: Path, image: str = ".png", text: str | None = ".txt") -> list[str]:
    """Only the copied images are saved the odd way, so a reader that misses them still runs."""
    _pairs(folder, ORDINARY)
    return _pairs(folder, COPIED, image, text)


def _imagefolder(folder: Path, samples: list[Sample], **fields: Any) -> list[str]:
    rows = ({"file_name": f"{x.name}.png", "text": x.caption, **fields} for x in samples)
    _put(folder / "metadata.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    return _pairs(folder, samples, text=None)


def _csv(path: Path, header: list[str], rows: Iterable[Iterable[Any]]) -> str:
    csv.writer(text := io.StringIO()).writerows([header, *rows])
    return _put(path, text.getvalue())


def _parquet(path: Path, rows: list[dict[str, Any]]) -> str:
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), buffer := io.BytesIO())
    return _put(path, buffer.getvalue())


def _renamed(names: Iterable[Any]) -> list[Sample]:
    return [sample._replace(name=str(name)) for sample, name in zip(ALL, names, strict=True)]


def _shard(root: Path) -> dict[str, bytes]:
    """Writes img2dataset's table and totals for one shard, and returns the shard's files."""
    files, rows = {}, []
    for sample in _renamed(f"{number:09}" for number in range(4)):
        rows.append({"caption": sample.caption, "key": sample.name, "status": "success"})
        files[f"{sample.name}.jpg"] = _encode(sample.image, ".jpg")
        files[f"{sample.name}.json"] = json.dumps(rows[-1]).encode()
        files[f"{sample.name}.txt"] = sample.caption.encode()
    _parquet(root / "00000.parquet", rows)
    _put(root / "00000_stats.json", json.dumps({"count": 4, "successes": 4}))
    return files


@case
def clean(root: Path) -> list[str]:
    """The control, with only the ordinary images: exit 0 and no copies."""
    return _pairs(root, ORDINARY)


@case
def sidecars(root: Path) -> list[str]:
    """The other control, NAME.png beside NAME.txt, as nearly every trainer takes it: 2 copies."""
    return _pairs(root, ALL)


@case
def bmp(root: Path) -> list[str]:
    """kohya and OneTrainer train on BMP files among the others: 2 copies."""
    return _mixed(root, ".bmp")


@case
def avif(root: Path) -> list[str]:
    """OneTrainer, and kohya with a plugin, train on AVIF saved from the web: 2 copies."""
    return _mixed(root, ".avif")


@case
def jxl(root: Path) -> list[str]:
    """kohya and SimpleTuner take JPEG XL: 2 copies, or with no decoder a refusal naming them."""
    import pillow_jxl  # noqa: F401

    return _mixed(root, ".jxl")


@case
def multi_line(root: Path) -> list[str]:
    """OneTrainer, SimpleTuner and kohya's wildcard mode take each line as a caption: 2 copies."""
    first, second = COPIED
    _put(root / f"{first.name}.txt", f"{first.caption}\n{OTHER_CAPTION}\n")
    _put(root / f"{second.name}.txt", f"{OTHER_CAPTION}\n{second.caption}\n")
    return _mixed(root, text=None)


@case
def symlinked_folder(root: Path) -> list[str]:
    """Anyone who links a shared folder into a training set to save disk space: 2 copies."""
    _pairs(root / "shared", COPIED)
    arguments = _pairs(root / "train", ORDINARY)
    (root / "train" / "linked").symlink_to("../shared", target_is_directory=True)
    return arguments


@case
def metadata_and_sidecars(root: Path) -> list[str]:
    """A Hugging Face imagefolder to which someone added images with .txt captions: 2 copies."""
    _imagefolder(root, ORDINARY)
    return _pairs(root, COPIED)


@case
def caption_suffix(root: Path) -> list[str]:
    """kohya's default caption file is NAME.caption, here among .txt ones: 2 copies."""
    return _mixed(root, text=".caption")


@case
def double_suffix(root: Path) -> list[str]:
    """Some taggers and downloaders write NAME.png.txt: 2 copies."""
    return _mixed(root, text=".png.txt")


@case
def kohya_folders(root: Path) -> list[str]:
    """kohya captions an image that has no caption file by its folder, REPEATS_CAPTION: 2 copies."""
    _pairs(root / "5_goods", ORDINARY)
    for sample in COPIED:
        _pairs(root / f"10_{sample.caption}", [sample], text=None)
    return [str(root)]


@case
def pandas_index(root: Path) -> list[str]:
    """A filtered DataFrame's to_csv, whose unnamed first column names the images: 2 copies."""
    samples = _renamed([0, 1, 5, 8])
    table = _csv(root / "captions.csv", ["", "caption"], ((x.name, x.caption) for x in samples))
    return [table, "--references", *_pairs(root / "images", samples, text=None)]


@case
def dreambooth(root: Path) -> list[str]:
    """diffusers' DreamBooth has one prompt: ask for it, and given COPIED[0]'s find that 1 copy."""
    return _pairs(root, ALL, text=None)


@case
def kohya_json(root: Path) -> list[str]:
    """kohya's fine-tuning metadata is one JSON object, keyed by each image's stem: 2 copies."""
    table = _put(root / "meta_cap.json", json.dumps({x.name: {"caption": x.caption} for x in ALL}))
    return [table, "--references", *_pairs(root / "images", ALL, text=None)]


@case
def coco(root: Path) -> list[str]:
    """COCO lists images and their several captions apart, joined by image_id: 2 copies."""
    samples = _renamed(f"{number:012}" for number in (9, 25, 30, 34))
    images = [{"id": int(x.name), "file_name": f"{x.name}.jpg"} for x in samples]
    pairs = [(int(x.name), text) for x in samples for text in (OTHER_CAPTION, x.caption)]
    notes = [{"id": n, "image_id": key, "caption": text} for n, (key, text) in enumerate(pairs)]
    document = {"info": {}, "licenses": [], "images": images, "annotations": notes}
    table = _put(root / "annotations" / "captions_train2017.json", json.dumps(document))
    return [table, "--references", *_pairs(root / "train2017", samples, ".jpg", None)]


@case
def webdataset(root: Path) -> list[str]:
    """img2dataset's tar shards, each beside a parquet table that has no images: 2 copies."""
    files = _shard(root)
    with tarfile.open(root / "00000.tar", "w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return [str(root)]


@case
def parquet_bytes(root: Path) -> list[str]:
    """A dataset from the Hugging Face hub, with each image's bytes in the table: 2 copies."""
    rows = [{"image": {"bytes": _encode(x.image), "path": None}, "text": x.caption} for x in ALL]
    _parquet(root / "data" / "train-00000-of-00001.parquet", rows)
    return [str(root)]


@case
def label_n(root: Path) -> list[str]:
    """Webster's tables mark what is not copied with N: 2 copies, and N is read as ordinary."""
    rows = [
        {"index": number, "caption": x.caption, "overfit_type": "MV" if x in COPIED else "N"}
        for number, x in enumerate(ALL)
    ]
    table = _parquet(root / "groundtruth.parquet", rows)
    return [table, "--references", *_pairs(root / "images", _renamed(range(4)), text=None)]


@case
def label_unknown(root: Path) -> list[str]:
    """An imagefolder whose label is a class: 2 copies, and evaluate says it can't use the label."""
    return _imagefolder(root, ALL, label="clothing")


@case
def masks(root: Path) -> list[str]:
    """OneTrainer keeps NAME-masklabel.png by each image: 2 copies, and duplicates.txt is empty."""
    mask = Image.new("L", (32, 32))
    mask.paste(255, (4, 4, 28, 28))
    for sample in ALL:
        _put(root / f"{sample.name}-masklabel.png", _encode(mask))
    return _pairs(root, ALL)


@case
def held_out_split(root: Path) -> list[str]:
    """An imagefolder whose test/ repeats a training image: 2 copies, and duplicates.txt empty."""
    _imagefolder(root / "train", ALL)
    _imagefolder(root / "test", [ORDINARY[0]._replace(name=name) for name in ("one", "two")])
    return [str(root)]


@case
def corrupt_exif(root: Path) -> list[str]:
    """A phone's rotated JPEG, in whose EXIF an editor left a tag of the wrong type: 2 copies."""
    orientation = struct.pack("<HHII", 274, 3, 1, 6)
    resolution_as_text = struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + resolution_as_text + bytes(4)
    arguments = _mixed(root, ".jpg")
    for sample in COPIED:
        _put(root / f"{sample.name}.jpg", _encode(sample.image.rotate(90), ".jpg", exif=exif))
    return arguments
