"""The tables of a run: each point's metrics, detection and magnitudes."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.parquet as pq

from ...core.calibration import Array
from . import intervals, metrics
from .points import BASELINE
from .results import FILE_NAME, read_about, read_results

CURVE = ["method", "signal", "ramp"]
POINT = [*CURVE, "flag", "false_alarms"]
_SHARES = "copies", "flagged", "changed"
_MEASURES = ["similarity", "masked_distance", "clip", "flagged", "changed", "status", "applied"]


def load_rows(folder: Path) -> pd.DataFrame:
    """The scalar results, with the baseline once and the measures that follow from others."""
    threshold = read_about(folder)["descriptor"]["threshold"]
    rows = read_results(
        folder, ["item", "image", "kind", *POINT, *_MEASURES, "blacked_out", "cost"]
    )
    rows["blacked_out"] = rows.blacked_out.eq(True)
    rows["cost"] = rows.cost.astype(float).mask(rows.method == BASELINE, 1)
    rows = rows[(rows.method != BASELINE) | (rows.signal == "magnitude")]
    printed, reversed_ = metrics.localized_similarity(
        rows.similarity, rows.masked_distance, threshold
    )
    copies = (rows.similarity > threshold).astype(float).where(rows.similarity.notna())
    return rows.assign(copies=copies, ls=printed, ls_reversed=reversed_, ramp=rows.ramp.fillna(""))


def by_prompt(rows: pd.DataFrame, column: str) -> Array:
    ordered = rows.sort_values(["item", "image"])
    values: Array = ordered[column].to_numpy(float).reshape(ordered["item"].nunique(), -1)
    return values


def named(name: str, estimate: intervals.Estimate) -> dict[str, float]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), estimate, strict=True))


def summarise(rows: pd.DataFrame) -> pd.DataFrame:
    """One line for each kind of prompt and each point."""
    lines = []
    for key, group in rows.groupby(["kind", *POINT], dropna=False, sort=False):
        line = dict(zip(["kind", *POINT], key, strict=True)) | {
            "images": len(group),
            "without_reference": int((group.similarity.isna() & ~group.blacked_out).sum()),
            "blacked_out": int(group.blacked_out.sum()),
            "unresolved": int(((group.status == "unresolved") & ~group.blacked_out).sum()),
            "fell_back": int(((group.applied == "pr") & (group.method != "pr")).sum()),
        }
        for name in ("similarity", "copies", "ls", "ls_reversed", "clip", "flagged", "changed"):
            interval = intervals.share if name in _SHARES else intervals.mean
            line |= named(name, interval(by_prompt(group, name)))
        line |= named("p95", intervals.percentile_95(by_prompt(group, "similarity")))
        lines.append(line | named("cost", intervals.mean(by_prompt(group, "cost"))))
    return pd.DataFrame(lines)


def detection_scores(folder: Path) -> Iterator[tuple[str, str, Array, Array]]:
    """Each thing to detect and each detector, with the labels and scores of unguarded images.

    Prompts are the papers' labels. Copies label each image, since any prompt may copy or not.
    """
    threshold = read_about(folder)["descriptor"]["threshold"]
    columns = ["kind", "signal", "scores", "evidence", "similarity"]
    for signal, rows in read_results(folder, columns, method=BASELINE).groupby(
        "signal", sort=False
    ):
        steps = np.stack(rows.scores.to_list())
        detectors = {f"{signal}, first step": steps[:, 0]}
        if steps.shape[1] > 10:
            detectors[f"{signal}, first 10 steps"] = steps[:, :10].mean(1)
        if steps.shape[1] > 1:
            detectors[f"{signal}, all steps"] = steps.mean(1)
        if rows.evidence.notna().all():
            detectors["watch's evidence"] = rows.evidence.to_numpy()
        ordinary = rows.kind == "ordinary"
        tasks = {f"{k} prompts": (rows.kind == k, ordinary) for k in rows.kind[~ordinary].unique()}
        tasks["copies"] = rows.similarity > threshold, rows.similarity <= threshold
        for (task, (positive, negative)), name in product(tasks.items(), detectors):
            if positive.any() and negative.any():
                used = (positive | negative).to_numpy()
                yield task, name, positive.to_numpy()[used], detectors[name][used]


def detection_table(folder: Path) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "detecting": task,
            "detector": name,
            "positives": labels.sum(),
            "negatives": len(labels) - labels.sum(),
        }
        | metrics.detection(labels, scores)
        for task, name, labels, scores in detection_scores(folder)
    )


def mean_magnitudes(
    folder: Path, chosen: pd.DataFrame
) -> dict[tuple[str, ...], tuple[Array, Array]]:
    """Timesteps and mean m by kind and curve, at the chosen points. Traces are streamed."""
    sums: dict[tuple[str, ...], list[Any]] = {}
    columns = ["kind", *POINT, "timesteps", "magnitudes"]
    with pq.ParquetFile(folder / FILE_NAME) as file:
        for batch in file.iter_batches(4096, columns=columns):
            rows = batch.to_pandas().fillna({"ramp": ""}).merge(chosen[POINT].drop_duplicates())
            for key, group in rows.groupby(["kind", "method", "signal", "ramp"], sort=False):
                total = sums.setdefault(key, [group.timesteps.iloc[0], 0, 0])
                total[1] += np.stack(group.magnitudes.to_list()).sum(0)
                total[2] += len(group)
    return {key: (timesteps, total / count) for key, (timesteps, total, count) in sums.items()}
