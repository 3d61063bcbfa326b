"""The default guard on models that memorize in different ways: python benchmarks/zoo.py --help.

Each line of the table is kept in build/benchmarks/zoo, so a second run goes on where one stopped.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pandas as pd
import typer
from common import counted_rows, table
from scipy.stats import binomtest
from zoo_models import FOLDER, Setting
from zoo_rows import rows as named_rows

import prss
from prss.core.randomness import seed_for
from prss.detectors import shield
from prss.methods import METHODS
from prss.runtime.pretrained import pick_device
from prss.runtime.progress import batched
from prss.workflows.model import Model

FIXED_STRENGTHS = (0.9, 0.8, 0.7, 0.6, 0.5, 0.4)
# The best fixed strength is the highest that meets the target for copies.
COPY_TARGET = 0.05
COLUMNS = ["copies", "copies not marked", "unresolved", "others flagged", "false alarms", "CLIP"]
COLUMNS += ["subject error", "variety", "evaluations"]


def generate(setting: Setting, model: Model, call: Any, prompts: list[str], key: str) -> Any:
    """`call` is the pipeline or a guard. Returns a row for each image, and the images."""
    rows, images = [], []
    for batch in batched(enumerate(prompts), 32):
        texts, seeds = [x for _, x in batch], [seed_for(key, number) for number, _ in batch]
        with counted_rows(model.pipe) as counts:
            result = call(**model.call(texts, seeds))
        images += result.images
        for at, copied in enumerate(setting.judge(result.images)):
            rows.append({"copied": copied, "evaluations": sum(counts) / len(batch)})
            if call is not model.pipe:
                report = result.reports[at]
                rows[-1] |= {
                    name: getattr(report, name) for name in ("flagged", "status", "applied")
                }
    return pd.DataFrame(rows), images


def share(flags: pd.Series) -> str:
    if flags.empty:
        return ""
    low, high = binomtest(int(flags.sum()), len(flags)).proportion_ci()
    return f"{100 * flags.mean():.1f} ({100 * low:.1f} to {100 * high:.1f})"


def thresholds_for(setting: Setting, method: str) -> prss.Thresholds:
    """The shipped ones where the method takes them, and else its own."""
    model, shipped, chosen = setting.model, setting.thresholds, METHODS[method]
    with suppress(prss.ThresholdsError):
        if shipped:
            shipped.select("magnitude", now := model.conditions, chosen.reach, chosen.needs(now))
            return shipped
    model = setting.base or model
    own = {"batch_size": 32, "checkpoint": FOLDER / "calibrations", "progress": False}
    return prss.calibrate(model.pipe, setting.ordinary, **own | model.arguments)


def no_paraphrases(prompt: str) -> list[str]:
    return []


def guard_for(setting: Setting, name: str) -> prss.Guard:
    method, *given = name.split(", ")
    if method == "spell":
        shield.RADIUS = float(given[0].removeprefix("radius "))
    by_references = method in ("references", "spell")
    return prss.Guard(
        setting.model.pipe,
        None if by_references else thresholds_for(setting, method),
        # The default install is measured as it runs before any language model is downloaded.
        no_paraphrases if name in ("auto", "references") else setting.paraphraser,
        method,
        on_unresolved="ignore",
        references=setting.references if by_references or "with references" in given else None,
    )


def false_alarms(setting: Setting, guard: prss.Guard, count: int, split: str) -> str:
    """Only the verdict counts here, so nothing is treated."""
    METHODS["verdict"] = replace(METHODS[guard.method], remedies=[])
    model, prompts = setting.innocent(count)
    rows, _ = generate(setting, model, replace(guard, method="verdict"), prompts, f"{split} others")
    return share(rows.flagged[~rows.copied])


def measure(setting: Setting, name: str, count: int, split: str, copied: Any) -> dict[str, Any]:
    """`copied` says which of the same seeds' images are copies with no guard."""
    model, prompts = setting.model, (setting.prompts * count)[:count]
    line: dict[str, Any] = {}
    if name == "fixed strength":
        for strength in FIXED_STRENGTHS:
            rows, images = generate(
                setting, model.at_strength(strength), model.pipe, prompts, split
            )
            if rows.copied.mean() <= COPY_TARGET:
                break
        line["guard"] = f"fixed strength {strength}"
    elif name == "none":
        rows, images = generate(setting, model, model.pipe, prompts, split)
        line["copied"] = rows.copied.tolist()
    else:
        rows, images = generate(setting, model, guard := guard_for(setting, name), prompts, split)
        line["unresolved"] = share(rows.status == "unresolved")
        line["remedies"] = rows.applied.value_counts().to_dict()
        line["copies not marked"] = share(rows.copied & (rows.status != "unresolved"))
        others = rows.flagged if copied is None else rows.flagged[~pd.Series(copied)]
        line["others flagged"] = f"{others.sum()} of {len(others)}"
        if name == "auto" and setting.innocent:
            line["false alarms"] = false_alarms(setting, guard, count, split)
    measured = {"copies": share(rows.copied), "evaluations": f"{rows.evaluations.mean():.0f}"}
    return line | measured | setting.looks(images, prompts)


def main(
    split: str = "report",
    images: int = 256,
    only: str = typer.Option("", help="A pattern for the settings' names."),
    guards: str = typer.Option("", help="The guards' names, between semicolons."),
    remedies: bool = typer.Option(False, help="Also count the remedies that were kept."),
) -> None:
    def lines() -> Iterator[dict[str, Any]]:
        for title in (x for x in named_rows(split) if re.search(only, x)):
            setting, copied = named_rows(split)[title](), None
            for name in (x for x in setting.guards if not guards or x in guards.split(";")):
                if not (kept := FOLDER / f"{split}-{images}/{title}/{name}.json").exists():
                    line = measure(setting, name, images, split, copied)
                    kept.parent.mkdir(parents=True, exist_ok=True)
                    kept.write_text(json.dumps(line))
                line = {"setting": title, "guard": name} | json.loads(kept.read_text())
                copied = line.get("copied", copied)
                shown = ["setting", "guard", *COLUMNS, *["remedies"] * remedies]
                yield {key: line.get(key, "") for key in shown}

    title = f"{images} images a line, split {split}; percentages with 95% intervals"
    table(title, lines(), str(pick_device()))


if __name__ == "__main__":
    typer.run(main)
