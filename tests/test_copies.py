"""The copy judge, its index, and duplicates."""

from pathlib import Path
from types import SimpleNamespace

import matplotlib.cbook
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter, ImageOps
from safetensors.torch import load_file
from sklearn.datasets import load_sample_image
from tiny import picture, rng
from torch.nn.functional import normalize

import prss
from prss.copies import aligned
from prss.copies.alignment import Patches, align
from prss.copies.descriptors import Descriptor, Search
from prss.copies.duplicates import duplicate_groups

# Photographs that come with our dependencies.
PHOTOS = {name: Image.fromarray(load_sample_image(f"{name}.jpg")) for name in ("china", "flower")}
PHOTOS["portrait"] = Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg"))


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for name, photo in PHOTOS.items():
        photo.save(folder / f"{name}.png")
    return prss.References(folder, index=folder / ".index")


def with_a_new_print(photo):
    (edited := photo.copy()).paste(picture().resize((photo.width // 3, photo.height)), (0, 0))
    return edited


def rearranged(photo):
    """All the same things, in other places."""
    (edited, (width, height)) = photo.copy(), (side // 3 for side in photo.size)
    for at, source in enumerate([4, 8, 3, 7, 2, 0, 5, 6, 1]):
        left, top = source % 3 * width, source // 3 * height
        edited.paste(
            photo.crop((left, top, left + width, top + height)), (at % 3 * width, at // 3 * height)
        )
    return edited


@pytest.mark.parametrize("name", PHOTOS)
def test_edited_copies_match_and_the_same_things_elsewhere_do_not(references, name):
    photo = PHOTOS[name]
    edits = [ImageOps.fit(photo, (512, 512)), ImageOps.mirror(photo), photo.convert("L")]
    edits += [photo.filter(ImageFilter.GaussianBlur(3)).resize((120, 110)), with_a_new_print(photo)]
    edits += [photo.crop((photo.width // 4, photo.height // 4, *photo.size))]
    same, *matches, other = references.nearest([photo, *edits, rearranged(photo)])
    assert {Path(match.path).stem for match in matches} == {name}
    assert same.similarity > 0.95
    assert min(match.similarity for match in matches) > references.threshold > other.similarity


def test_the_region_is_the_part_that_was_copied(references):
    edited = ImageOps.mirror(with_a_new_print(PHOTOS["china"]))
    ours, theirs = (region.float() for region in references.search.regions(edited, 0))
    assert ours[:, -4:].mean() < 0.1 < 0.6 < ours[:, :8].mean()
    assert theirs[:, :4].mean() < 0.1 < 0.4 < theirs[:, -8:].mean()


def test_the_report_marks_it(references, testbed, tmp_path):
    # An audit of anything shows its closest pairs.
    result = prss.audit(
        testbed,
        references.paths[0].parent,
        "a red bag",
        descriptor="aligned",
        images=1,
        out=tmp_path,
    )
    assert (result.copied, result.complete, len(result.nearest)) == ([], True, 1)
    assert result.report.read_text().count("<img") == 2


@given(st.integers(0, 2**31), st.integers(0, 5), st.integers(0, 5))
def test_a_shifted_window_aligns_whole_and_shuffled_patches_do_not(seed, top, left):
    tokens = normalize(torch.randn(16, 16, 224, generator=rng(seed)), dim=-1)
    whole = Patches(tokens.flatten(0, 1), (16, 16), torch.ones(256))
    window = tokens[top : top + 10, left : left + 11].flatten(0, 1)
    found = align(Patches(window, (10, 11), torch.ones(110)), whole)
    assert found.score > 0.99
    assert (
        found.reference_region[top : top + 10, left : left + 11].sum()
        == found.reference_region.sum()
        == 110
    )
    shuffled = window[torch.randperm(110, generator=rng(seed))]
    assert align(Patches(shuffled, (10, 11), torch.ones(110)), whole).score < 0.15


def test_a_plain_background_is_no_copy_but_a_plain_picture_can_be_copied(tmp_path):
    def on_white(photo):
        (canvas := Image.new("RGB", (400, 400), "white")).paste(
            photo.resize((130, 130)), (135, 135)
        )
        return canvas

    on_white(PHOTOS["portrait"]).save(tmp_path / "a.png")
    references = prss.References(tmp_path)
    pictures = [on_white(PHOTOS[name]) for name in ("portrait", "china")]
    same, other, blank = references.nearest([*pictures, Image.new("RGB", (64, 64), "white")])
    assert same.similarity > references.threshold > max(other.similarity, blank.similarity)


def test_the_shortlist_keeps_the_source_and_duplicates_are_found(tmp_path, monkeypatch):
    monkeypatch.setattr(aligned, "SHORTLIST", 3)
    for number in range(12):
        picture(number, 8 + number).resize((64, 64)).save(tmp_path / f"noise-{number}.png")
    for name, photo in PHOTOS.items():
        photo.save(tmp_path / f"{name}.png")
    PHOTOS["china"].resize((320, 213)).save(tmp_path / "small.jpg")
    references = prss.References(tmp_path)
    (match,) = references.nearest([ImageOps.mirror(ImageOps.fit(PHOTOS["flower"], (300, 300)))])
    assert (Path(match.path).stem, match.similarity > references.threshold) == ("flower", True)
    assert duplicate_groups(references.search, 0.75) == [*range(15), 0]


def test_which_judge_is_the_default(references, monkeypatch):
    monkeypatch.setattr(Descriptor, "network", lambda self, pixels: pixels.mean((2, 3)))
    names = [
        prss.References(references.paths, **settings).descriptor.name
        for settings in ({}, {"threshold": 0.6}, {"weights": "sscd.pt"})
    ]
    assert names == ["aligned", "aligned", "sscd_disc_mixup"]


def test_the_index_resumes_and_forgets_what_has_changed(tmp_path, monkeypatch):
    monkeypatch.setattr("prss.copies.index.SHARD", 2)
    for number in range(5):
        picture(number).save(tmp_path / f"{number}.png")
    prepared, prepare = [], Descriptor.prepare

    def interrupted_once(descriptor, image):
        prepared.append(image)
        if len(prepared) == 4:
            raise KeyboardInterrupt
        return prepare(descriptor, image)

    def stored_rows():
        prss.References(tmp_path, "backdrop", index=tmp_path / ".index")
        return sum(len(load_file(x)["embeddings"]) for x in tmp_path.glob(".index/*/*"))

    monkeypatch.setattr(Descriptor, "prepare", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        stored_rows()
    assert (stored_rows(), len(prepared)) == (5, 4 + 3)
    picture(9, 40).save(tmp_path / "0.png")
    (tmp_path / "4.png").unlink()
    prss.References([tmp_path / "1.png"], "backdrop", index=tmp_path / ".index")
    assert (stored_rows(), len(prepared)) == (4, 8)


def grouped(embeddings, threshold):
    index = SimpleNamespace(embeddings=normalize(embeddings))
    return duplicate_groups(Search(Descriptor("backdrop", threshold=threshold), index), threshold)


def test_duplicates_are_grouped_across_blocks():
    sources = torch.randint(700, (1200,), generator=rng())
    noise = 0.05 * torch.randn(1200, 64, generator=rng(1))
    noisy = torch.randn(700, 64, generator=rng())[sources] + noise
    assert grouped(noisy, 0.9) == [sources.tolist().index(source) for source in sources.tolist()]


@given(st.permutations(range(8)))
def test_a_chain_of_near_matches_joins_no_unlike_pictures(order):
    angles = 0.3 * torch.tensor(order)
    firsts = grouped(torch.stack([angles.cos(), angles.sin()], 1), 0.9)
    assert len(set(firsts)) < 8
    assert all(
        abs(order[a] - order[b]) <= 1 for a in range(8) for b in range(8) if firsts[a] == firsts[b]
    )
