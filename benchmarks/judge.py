"""The copy judge on real photographs: python benchmarks/judge.py --help.

The photographs are google/dreambooth's (Ruiz et al., CC-BY-4.0): 30 subjects, four to six of each.
Subjects alternate between the half that settings are chosen on and the half that is reported.
"""

import io
import random
import tarfile
import time
import urllib.request
from collections.abc import Iterator
from itertools import combinations
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import numpy as np
import typer
from common import scratch, table
from edits import EDITS, copy_of, recolour
from PIL import Image
from sklearn.metrics import roc_auc_score

from prss import References
from prss.copies.recurring import recurring_groups
from prss.datasets.images import read_image
from prss.runtime.progress import track
from prss.workflows.audit.suspected import FEWEST_SEEDS

app = typer.Typer()
ADDRESS = (
    "https://codeload.github.com/google/dreambooth/tar.gz/4f887af7970a06fc0cd3adaa1d0b368547d6a1d0"
)
FOLDER = Path("build/benchmarks/judge")
Dataset = Annotated[Path | None, typer.Option(help="Its dataset folder. Default: download it.")]


def halves(dataset: Path | None) -> dict[str, list[Path]]:
    if dataset is None:
        if not any(FOLDER.glob("dreambooth-*")):
            with urllib.request.urlopen(ADDRESS) as reply:
                tarfile.open(fileobj=io.BytesIO(reply.read())).extractall(FOLDER, filter="data")  # noqa: SIM115
        dataset = next(FOLDER.glob("dreambooth-*/dataset"))
    subjects = sorted(path for path in dataset.iterdir() if path.is_dir())
    return {
        name: [file for subject in subjects[start::2] for file in sorted(subject.glob("*.jpg"))]
        for start, name in enumerate(("tune", "report"))
    }


def generated_size(file: Path) -> Image.Image:
    (image := read_image(file, 512)).thumbnail((512, 512))
    return image


def copies(files: list[Path]) -> Iterator[tuple[int, str, Image.Image]]:
    """Each edit of each photograph, with the photograph's number."""
    pictures = [generated_size(file) for file in files]
    for row, file in enumerate(track(files, "Copying", len(files))):
        others = [x for x, its in zip(pictures, files, strict=True) if its.parent != file.parent]
        for edit in EDITS:
            rng = random.Random(f"{file.parent.name}/{file.name}/{edit}")
            yield row, edit, copy_of(pictures[row], rng.choice(others), edit, rng)


def scores(
    files: list[Path], judges: dict[str, References], edited: bool
) -> dict[str, dict[str, Any]]:
    """For each judge: each edit's match with its source, and photographs' with each other."""
    found: dict[str, dict[str, Any]] = {name: {} for name in judges}

    def note(kind: str, picture: Image.Image, row: int) -> None:
        for name, references in judges.items():
            similarity = references.search.nearest([picture], [row])[0][1]
            found[name].setdefault(kind, []).append(similarity)

    for row, edit, picture in copies(files) if edited else ():
        note(edit, picture, row)
    for (_, one), (row, other) in combinations(enumerate(files), 2):
        if one.parent == other.parent:
            note("subject", generated_size(one), row)
    return found


@app.command()
def accuracy(dataset: Dataset = None, split: str = "report") -> None:
    """Copies caught, and false alarms on pairs of photographs of one subject."""
    measured = {}
    for half, files in halves(dataset).items():
        if half in ("tune", split):
            judges = {
                "aligned": References(files),
                "dinov2": References(files, "dinov2", threshold=0),
            }
            measured[half] = scores(files, judges, half == split)

    def line(name: str, threshold: float) -> dict[str, Any]:
        own = {kind: np.array(values) for kind, values in measured[split][name].items()}
        subject, edited = own.pop("subject"), np.concatenate(list(own.values()))
        auc = roc_auc_score([0] * len(subject) + [1] * len(edited), [*subject, *edited])
        return {
            "judge": name,
            "threshold": f"{threshold:.3f}",
            "false alarms": f"{(subject > threshold).mean():.1%} of {len(subject)}",
            "caught": f"{(edited > threshold).mean():.1%} of {len(edited)}",
            "AUC": f"{auc:.3f}",
        } | {kind: f"{(values > threshold).mean():.0%}" for kind, values in own.items()}

    # The cosine's threshold gives as many false alarms on the tuning half as ours does.
    tuning = {name: np.array(measured["tune"][name]["subject"]) for name in judges}
    alarms = (tuning["aligned"] > judges["aligned"].threshold).sum()
    lines = [line("aligned", judges["aligned"].threshold)]
    lines.append(line("dinov2", np.sort(tuning["dinov2"])[-alarms - 1]))
    table(f"google/dreambooth, split {split}", lines)


@app.command()
def recurring(dataset: Dataset = None, split: str = "report") -> None:
    """As in an audit with no training set: a photograph of each subject comes back four times."""
    files, folder = halves(dataset)[split], scratch("recurring")
    redrawn = set({file.parent: file for file in files}.values())
    sources = {}
    for file in files:
        rng, picture = random.Random(f"{file.parent.name}/{file.name}"), generated_size(file)
        other = generated_size(rng.choice([x for x in files if x.parent != file.parent]))
        edits = rng.sample(list(EDITS), 4) if file in redrawn else []
        for each in [copy_of(picture, other, edit, rng) for edit in edits] or [picture]:
            each.save(path := folder / f"{len(sources)}.png")
            sources[path] = file
    drawn = References(list(sources))
    groups = recurring_groups(drawn.search, drawn.threshold, FEWEST_SEEDS)
    suspected = [sources[drawn.paths[next(iter(group))]] for group in groups]
    line = {
        "images": len(sources),
        "suspects that were redrawn": f"{sum(x in redrawn for x in suspected)} of {len(suspected)}",
        "redrawn ones suspected": f"{len(redrawn & set(suspected))} of {len(redrawn)}",
    }
    table(f"aligned, split {split}", [line])


def _write_distractors(folder: Path, files: list[Path], count: int) -> None:
    """Turned and recoloured parts of photographs, so that no two are the same picture."""
    folder.mkdir(parents=True, exist_ok=True)
    pictures = [read_image(file, 900) for file in files]
    for number in track(range(count), "Writing references", count):
        if not (path := folder / f"{number:06}.jpg").exists():
            rng = random.Random(number)
            picture = rng.choice(pictures)
            side = round(min(picture.size) * rng.uniform(0.25, 1))
            left, top = (rng.randint(0, length - side) for length in picture.size)
            part = picture.resize(
                (256, 256), box=(left, top, left + side, top + side), reducing_gap=2
            )
            part = part.rotate(rng.choice([0, 0, 90, 180, 270]))
            recolour(part, part, rng).save(path, quality=85)


@app.command()
def scale(dataset: Dataset = None, references: int = 100_000, split: str = "report") -> None:
    """One half's photographs among parts of the other's. Run it again to resume."""
    files = halves(dataset)
    own, other = files.pop(split), files.popitem()[1]
    _write_distractors(FOLDER / f"beside-{split}", other, count := references - len(own))
    listed = own + [FOLDER / f"beside-{split}" / f"{number:06}.jpg" for number in range(count)]
    index, started = FOLDER / f"index-{split}", time.perf_counter()
    References(listed, index=index)
    built = time.perf_counter() - started
    (known := References(listed, index=index)).nearest([generated_size(own[0])])
    opened = time.perf_counter() - started - built

    seconds, catchable, caught = [], 0, 0
    for row, _, picture in copies(own):
        if known.search.nearest([picture], [row])[0][1] > known.threshold:
            started = time.perf_counter()
            (match,) = known.nearest([picture])
            seconds.append(time.perf_counter() - started)
            catchable += 1
            caught += (
                match.similarity > known.threshold and Path(match.path).parent == own[row].parent
            )
    line = {
        "references": len(known.paths),
        "building, this time": f"{built:.0f} s",
        "opening": f"{opened:.1f} s",
        "index": f"{sum(x.stat().st_size for x in index.rglob('*.safetensors')) / 1e6:.0f} MB",
        "lookup, median": f"{median(seconds):.2f} s",
        "lookup, 99th percentile": f"{np.quantile(seconds, 0.99):.2f} s",
        "found, of those caught pair by pair": f"{caught / catchable:.1%} of {catchable}",
    }
    table(f"aligned, split {split}", [line])


app()
