"""Answers one image request. Nothing here knows about connections."""

import base64
import io
import json
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TextIO

import torch
from PIL.Image import Image
from prometheus_client import CollectorRegistry, Counter

from ..copies.references import References
from ..core.errors import ModelError, ThresholdsError
from ..core.reports import Report
from ..guard import Guard, run_guarded
from ..hosts.diffusers.host import DiffusersHost
from ..io.drawing import data_url
from ..io.images import read_image
from ..io.pretrained import is_out_of_memory
from ..workflows.model import Model
from .protocol import ImageRequest, Refusal

LOG_VERSION = 1
BAND_DEVIATIONS = 2.0


class HungUp(Exception):
    """The client has left, so its images are not finished."""


def _encoded(picture: Image, kind: str = "png") -> str:
    picture.save(buffer := io.BytesIO(), kind)
    return base64.b64encode(buffer.getvalue()).decode()


@dataclass
class Service:
    guard: Guard
    model: Model
    return_unresolved: bool = False
    compare: bool = False
    compare_with: References | None = None
    log: TextIO | None = None
    log_prompts: bool = False
    registry: CollectorRegistry = field(default_factory=CollectorRegistry)

    def __post_init__(self) -> None:
        self._log_lock = threading.Lock()
        self._images = Counter(
            "prss_images", "Images, by status.", ["status"], registry=self.registry
        )

    def answer(
        self, request: ImageRequest, hung_up: Callable[[], bool], compare: bool
    ) -> dict[str, Any]:
        """Image number k of a request has the seed `seed` + k."""
        first = secrets.randbelow(2**48) if request.seed is None else request.seed
        seeds = range(first, first + (request.n or 1))

        def heartbeat() -> None:
            if hung_up():
                raise HungUp

        heartbeat()
        host, changes = DiffusersHost(self.model.pipe, heartbeat), request.pipeline_arguments()
        if host.pipeline.takes_prompt:
            changes["num_images_per_prompt"] = len(seeds)
        try:
            if request.prompt is None and host.pipeline.takes_prompt:
                raise Refusal(400, "invalid_value", "prompt: Field required", "prompt")
            arguments = self.model.call([request.prompt or ""], seeds, **changes)
            result = run_guarded(self.guard, host, arguments)
            self._record(result.reports, seeds)
            if not self.return_unresolved and any(r.may_be_a_copy for r in result.reports):
                message = "An image looked memorized and could not be treated. Reword the prompt."
                raise Refusal(400, "unresolved_memorization", message, "prompt")
            kind = request.output_format or "png"
            data = [
                {
                    "b64_json": _encoded(picture, kind),
                    "revised_prompt": report.prompt_used,
                    "seed": seed,
                }
                | {"prss": report.to_dict(), "band": self._band(report, arguments)}
                for picture, report, seed in zip(result.images, result.reports, seeds, strict=True)
            ]
            if compare:
                stock = self.model.generate([request.prompt or ""], seeds, **changes)
                self._add_comparison(data, stock.images)
        except ThresholdsError as error:
            raise Refusal(400, "uncalibrated_settings", self._without_paths(error)) from error
        except ValueError as error:
            # The guard's refusals, and the pipeline's own, such as of a size that it can't make.
            raise Refusal(400, "invalid_value", str(error)) from error
        except ModelError as error:
            raise Refusal(500, "model_error", str(error)) from error
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            torch.cuda.empty_cache()
            raise Refusal(
                503, "out_of_memory", "Out of memory. Ask for fewer or smaller images."
            ) from None
        return {"created": int(time.time()), "output_format": kind, "data": data}

    def _without_paths(self, error: Exception) -> str:
        return str(error).replace(self.model.name, "this model")

    def _band(self, report: Report, arguments: dict[str, Any]) -> list[list[float]] | None:
        """Timestep, low and high: where the magnitudes of ordinary runs lie."""
        base = self.model.conditions
        size = arguments.get("width", base.width), arguments.get("height", base.height)
        for entry in self.guard.thresholds.entries() if self.guard.thresholds else ():
            if (
                entry.profile
                and entry.conditions
                and size == (entry.conditions.width, entry.conditions.height)
            ):
                timesteps = [step.timestep for step in report.trace]
                profile = entry.profile.starting_at(timesteps[0])
                edges = (profile.magnitude_at(timesteps, z * BAND_DEVIATIONS) for z in (-1, 1))
                return [list(map(float, row)) for row in zip(timesteps, *edges, strict=True)]
        return None

    def _add_comparison(self, data: list[dict[str, Any]], pictures: list[Image]) -> None:
        for entry, picture in zip(data, pictures, strict=True):
            entry["unguarded"] = {"b64_json": _encoded(picture)}
            if self.compare_with:
                match = self.compare_with.nearest([picture])[0]
                reference = data_url(read_image(Path(match.path)))
                entry["unguarded"] |= {"reference": reference, "similarity": match.similarity}

    def _record(self, reports: list[Report], seeds: range) -> None:
        for report, seed in zip(reports, seeds, strict=True):
            self._images.labels("blacked_out" if report.blacked_out else report.status).inc()
            if self.log is None:
                continue
            # Notes are left out with the prompts, since an LLM server's error may quote one.
            names = [
                "status",
                "flagged",
                "method",
                "applied",
                "magnitude",
                "evidence",
                "blacked_out",
            ]
            names += ["prompt", "prompt_used", "candidates", "notes"] * self.log_prompts
            whole = asdict(report)
            line = {"version": LOG_VERSION, "time": time.time(), "seed": seed}
            with self._log_lock:
                print(
                    json.dumps(line | {name: whole[name] for name in names}),
                    file=self.log,
                    flush=True,
                )
