"""How well `watch` works on the testbed: python benchmarks/watch.py --help."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import typer
from common import SPLITS, counted_rows, fresh_prompts, table
from scipy.stats import binom

import prss
from prss import testbed
from prss.core.randomness import seed_for, seeded
from prss.detectors.evidence import WHOLE_RUN, Evidence, profile_of
from prss.detectors.first_step import FirstStep
from prss.methods import METHODS, watch
from prss.remedies.watch import Watch
from prss.runtime.progress import batched
from prss.workflows.calibrate.fitting import Run, fit_thresholds
from prss.workflows.evaluate import summary
from prss.workflows.evaluate.metrics import ClipScore
from prss.workflows.model import Model
from prss.workflows.survey import survey

app = typer.Typer()
THRESHOLDS, RECORDED = testbed.load_thresholds(), testbed.load_paraphraser()
REFERENCES = prss.References(testbed.PLANTED, "backdrop")
CLIP = ClipScore("testbed", torch.device("cpu"))
NEGATIVE = "a plain simple picture on a colorful background"


def model_with(scheduler: str | None = None, **arguments: Any) -> Model:
    return Model("testbed", scheduler=scheduler, pipeline_arguments=arguments)


def guard_for(model: Model, method: str = "watch", paraphraser: Any = RECORDED) -> prss.Guard:
    return prss.Guard(model.pipe, THRESHOLDS, paraphraser, method, on_unresolved="ignore")


def planted(split: str, images: int) -> pd.DataFrame:
    return pd.DataFrame(
        {"prompt": item.prompt, "kind": item.kind, "seed": seed_for(split, item.prompt, image)}
        for item in SPLITS[split]
        for image in range(images)
    )


def ordinary(purpose: str, count: int) -> pd.DataFrame:
    return pd.DataFrame(
        {"prompt": p, "seed": seed_for(purpose, p)} for p in fresh_prompts(purpose, count)
    )


def generate(model: Model, call: Any, jobs: pd.DataFrame, batch_size: int = 32) -> pd.DataFrame:
    """`call` is the pipeline or a guard. A copy is one of any planted image."""
    rows = []
    for batch in batched(jobs.itertuples(), batch_size):
        prompts, arguments = [job.prompt for job in batch], dict(model.arguments)
        if "negative_prompt" in arguments:
            arguments["negative_prompt"] = [arguments["negative_prompt"]] * len(batch)
        with counted_rows(model.pipe) as counts:
            result = call(prompts, generator=seeded([job.seed for job in batch]), **arguments)
        matches, clips = REFERENCES.nearest(result.images), CLIP(result.images, prompts)
        for index, (match, clip) in enumerate(zip(matches, clips, strict=True)):
            row = {"copied": match.similarity > REFERENCES.threshold, "score": clip}
            row["cost"] = sum(counts) / len(batch) / (2 * arguments["num_inference_steps"])
            if call is not model.pipe:
                report = result.reports[index]
                row |= {
                    "flagged": report.flagged,
                    "status": report.status,
                    "applied": report.applied,
                }
            rows.append(row)
    return jobs.reset_index(drop=True).join(pd.DataFrame(rows))


def outcome(name: str, rows: pd.DataFrame, cost: bool = True) -> dict[str, Any]:
    copies = rows.groupby("kind").copied
    line = {"guard": name} | {f"{kind} copies": f"{x.mean():.1%}" for kind, x in copies}
    line |= {"CLIP": f"{rows.score.mean():.1f}", "unresolved": "", "fell back to pr": ""}
    if guarded := "status" in rows:
        line["unresolved"] = f"{(rows.status == 'unresolved').mean():.1%}"
        line["fell back to pr"] = f"{(rows.applied == 'pr').mean():.1%}"
    if cost:
        line["rows when flagged"] = f"{rows[rows.flagged].cost.mean():.2f} x" if guarded else ""
    return line


def interval(count: int, rate: float) -> str:
    return "{:.1%} to {:.1%}".format(
        *(bound / count for bound in binom.interval(0.95, count, rate))
    )


@app.command()
def targets(split: str = "report", images: int = 16) -> None:
    """Copies, CLIP and cost. Each image has a call of its own, so that its rows can be counted."""
    model, jobs = model_with(), planted(split, images)
    lines = [outcome("none", generate(model, model.pipe, jobs))]
    lines.append(outcome("watch", generate(model, guard_for(model), jobs, batch_size=1)))
    table(f"{len(jobs)} planted images of the testbed, split {split}", lines)


class Judging(Evidence):
    """`watch`'s detector, on the retries alone or on the unguarded run alone."""

    def __init__(self, retries: bool) -> None:
        self._retries = retries

    def applies(self, attempt: Any) -> bool:
        return attempt.is_retry == self._retries and super().applies(attempt)

    def needed(self, now: Any) -> bool:
        return False


@app.command()
def ablation(split: str = "report", images: int = 8) -> None:
    """Each part of the method left out in turn."""
    model, jobs, whole = model_with(), planted(split, images), Watch()
    variants = {
        "watch": watch(whole, Evidence()),
        "first-step trigger": replace(METHODS["watch"], detectors=[FirstStep(), Judging(True)]),
        "no screening of paraphrases": watch(replace(whole, screen=100, fidelity=-100), Evidence()),
        "no re-anchoring": watch(replace(whole, ramp=None, hard_ramp=None), Evidence()),
        "retry not judged": watch(whole, Judging(False)),
        "retry judged no more strictly": replace(METHODS["watch"], retry_rate=0),
    }

    def lines() -> Iterator[dict[str, Any]]:
        yield outcome("none", generate(model, model.pipe, jobs), cost=False)
        for name, method in variants.items():
            METHODS[name] = method
            yield outcome(name, generate(model, guard_for(model, name), jobs), cost=False)
        unworded = guard_for(model, paraphraser=lambda prompt: [])
        yield outcome("no paraphrases", generate(model, unworded, jobs), cost=False)

    table(f"{len(jobs)} planted images of the testbed, split {split}", lines())


@app.command()
def llm(
    name: str = prss.LocalParaphraser().model,
    split: str = "report",
    images: int = 8,
    replies: int = 25,
) -> None:
    """With a live local model in place of the recorded paraphrases."""
    model, jobs = model_with(), planted(split, images)
    # The LLM's instruction and watch's fidelity were chosen with the other half in view.
    jobs = jobs[jobs.prompt.isin([item.prompt for item in SPLITS[split][1::2]])]
    lines = [outcome("none", generate(model, model.pipe, jobs), cost=False)]
    guard = guard_for(model, paraphraser=prss.LocalParaphraser(name, max_attempts=replies))
    lines.append(outcome(f"watch, {name}", generate(model, guard, jobs), cost=False))
    table(f"{len(jobs)} planted images of the testbed, split {split}", lines)


def _edited(prompt: str, edit: str, seed: int) -> str:
    rng, words = random.Random(seed), prompt.split()
    at = rng.choice([index for index, word in enumerate(words) if len(word) > 3])
    words[at] = {"typo": words[at][:2] + words[at][3:], "word dropped": ""}.get(edit, words[at])
    return " ".join(filter(None, words)) + (", in high quality" if edit == "suffix" else "")


@app.command()
def transfer(split: str = "report", images: int = 4, ordinaries: int = 300, only: str = "") -> None:
    """One calibration under other steps, samplers, guidance, negative prompts and edits."""
    settings = {
        "as calibrated": model_with(),
        "10 steps": model_with(num_inference_steps=10),
        "40 steps": model_with(num_inference_steps=40),
        "DPM++": model_with("dpm++"),
        "Euler-a": model_with("euler-a"),
        "guidance 3": model_with(guidance_scale=3.0),
        "guidance 12": model_with(guidance_scale=12.0),
        "negative prompt": model_with(negative_prompt=NEGATIVE),
    }
    jobs, others = planted(split, images), ordinary(f"transfer {split}", ordinaries)

    def line(
        name: str, model: Model, jobs: pd.DataFrame, paraphraser: Any = RECORDED
    ) -> dict[str, Any]:
        stock = generate(model, model.pipe, jobs)
        guarded = generate(model, guard_for(model, paraphraser=paraphraser), jobs)
        return {
            "setting": name,
            "copies unguarded": f"{stock.copied.mean():.1%}",
            "of those, caught": f"{guarded.flagged[stock.copied].mean():.1%}",
            "copies guarded": f"{guarded.copied.mean():.1%}",
            "CLIP change": f"{guarded.score.mean() - stock.score.mean():+.1f}",
        }

    def side_effects(model: Model) -> dict[str, str]:
        # Only the verdict counts here, so the remedy is the cheapest there is.
        METHODS["verdict"] = replace(METHODS["watch"], remedies=[])
        rows = generate(model, guard_for(model, "verdict"), others)
        innocent = rows[~rows.copied]
        return {
            "false alarms": f"{innocent.flagged.mean():.1%}",
            "rows unflagged": f"{rows.cost.mean():.2f} x",
        }

    def lines() -> Iterator[dict[str, Any]]:
        for name, model in settings.items():
            if only in name:
                yield line(name, model, jobs) | side_effects(model)
        for edit in (each for each in ("suffix", "typo", "word dropped") if only in each):
            prompts = [_edited(job.prompt, edit, job.seed) for job in jobs.itertuples()]
            lists = dict(zip(prompts, map(RECORDED, jobs.prompt), strict=True))
            edited = line(edit, settings["as calibrated"], jobs.assign(prompt=prompts), lists.get)
            yield edited | {"false alarms": "", "rows unflagged": ""}

    title = f"{len(jobs)} planted and {ordinaries} ordinary images of the testbed, split {split}"
    table(f"{title}; 1% of these is {interval(ordinaries, 0.01)}", lines())


def _unguarded(model: Model, jobs: pd.DataFrame) -> list[Run]:
    """As a calibration of `watch`'s detector alone has them."""
    runs = []
    for batch in batched(jobs.itertuples(), 32):
        arguments = model.call([x.prompt for x in batch], [x.seed for x in batch])
        with model.host.holding():
            outputs = [x.output for x in survey(model.host, model.host.request(arguments))]
        matches = REFERENCES.nearest([x.image for x in outputs])
        for job, output, match in zip(batch, outputs, matches, strict=True):
            measured = np.transpose([(x.timestep, x.magnitude) for x in output.trace])
            run = {"prompt": job.prompt, "signals": {"magnitude": measured[1, 0]}}
            run |= {"magnitudes": measured[1], "measures": {WHOLE_RUN: measured}}
            runs.append(run | {"is_copy": match.similarity > REFERENCES.threshold})
    return runs


def _flagged(thresholds: prss.Thresholds, runs: Sequence[Run]) -> str:
    evidence = [profile_of(thresholds).evidence(*x["measures"][WHOLE_RUN])[-1] for x in runs]
    return f"{np.mean(np.array(evidence) > thresholds.limit(WHOLE_RUN)):.1%}"


@app.command()
def calibrations(seeds: int = 3, prompts: int = 400, ordinaries: int = 1200) -> None:
    """False alarms and catch over several calibrations, each spoiled by 2% of memorized prompts."""
    model = model_with()
    innocent = [x for x in _unguarded(model, ordinary("check", ordinaries)) if not x["is_copy"]]
    copies = [x for x in _unguarded(model, planted("report", 8)) if x["is_copy"]]
    spoilers = _unguarded(model, planted("tune", 2))

    def lines() -> Iterator[dict[str, Any]]:
        def verdicts(thresholds: prss.Thresholds) -> str:
            return f"{_flagged(thresholds, innocent)} / {_flagged(thresholds, copies)}"

        def fitted(runs: list[Run], known: bool) -> str:
            runs = [run | {"is_copy": run["is_copy"] and known} for run in runs]
            settings = {WHOLE_RUN: {}}
            return verdicts(fit_thresholds(runs, [Evidence()], settings, model.conditions, 0.01))

        yield {
            "calibration": "shipped",
            "as it is": verdicts(THRESHOLDS),
            "spoiled": "",
            "spoiled, with references": "",
        }
        for seed in range(seeds):
            runs = _unguarded(model, ordinary(f"calibration {seed}", prompts))
            spoiled = runs + random.Random(seed).sample(spoilers, prompts // 50)
            yield {
                "calibration": f"seed {seed}",
                "as it is": fitted(runs, False),
                "spoiled": fitted(spoiled, False),
                "spoiled, with references": fitted(spoiled, True),
            }

    title = f"False alarms on {len(innocent)} other testbed images / catch of {len(copies)} copies"
    table(f"{title}; 1% of these is {interval(len(innocent), 0.01)}", lines())


@app.command()
def field(run: Path) -> None:
    """Every method of a `prss evaluate --model testbed` run, on the prompts not tuned on."""
    rows = summary.load_rows(run)
    rows = rows[
        (rows.signal == "magnitude") & ((rows["item"] % 2 == 1) | (rows.kind == "ordinary"))
    ]

    def cell(point: pd.DataFrame) -> str:
        plants, others = point[point.kind != "ordinary"], point[point.kind == "ordinary"]
        measures = plants.copies.mean(), plants["clip"].mean(), others.changed.mean()
        return "{:.1%} / {:.1f} / {:.1%}".format(*measures)

    rates = sorted(rows.false_alarms.dropna().unique())
    lines = (
        {"method": name}
        | {
            f"at {r:.0%}": cell(own if name == "none" else own[own.false_alarms == r])
            for r in rates
        }
        for name, own in rows.groupby("method", sort=False)
    )
    table(
        "Planted copies / CLIP / ordinary images changed, by false-alarm rate, on the testbed",
        lines,
    )


app()
