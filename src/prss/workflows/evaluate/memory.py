"""Finished runs, kept so that a sweep's plan which would repeat one costs nothing."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from typing import Any

from ...core.frame import Frame
from ...core.host import OnFrame, Output, Request
from ...core.plan import Plan
from ...hosts.diffusers.host import DiffusersHost
from ...hosts.diffusers.steps import NEGATIVE

# The identity of a run of the user's own prompt, which no method's code has a say in.
PLAIN = "prompt"


def _follows(made: Output, plan: Plan) -> bool:
    """Whether the plan's rule would have steered exactly as this run was steered."""
    magnitudes: list[float] = []
    for step in made.trace:
        weight: float | None = 0.0
        if plan.rule:
            if step.magnitude is None:
                return False
            magnitudes.append(step.magnitude)
            weight = plan.rule(step.timestep, magnitudes)
        if weight != (step.weight if step.guided else None):
            return False
    return True


def _rows_of(frame: Frame, plan: Plan, request: Request) -> set[Hashable]:
    """The denoiser rows that the step takes when nothing is remembered."""
    prompts: list[Hashable] = [plan.conditioning or frame.prompt]
    prompts += [NEGATIVE if request.has_negative else ""] * request.guided
    prompts += [frame.prompt] * bool(frame.step.weight)
    prompts += [""] * bool(plan.rule or (request.guided and plan.traced))
    return frame.asked | {(prompt, None) for prompt in prompts}


class RememberingHost(DiffusersHost):
    """For one request. A known run is shown to the detectors again from its trace."""

    def __init__(self, pipe: Any) -> None:
        super().__init__(pipe)
        self.made: dict[tuple[int, str | None], list[Output]] = defaultdict(list)
        self._needs_latents, self._scope, self._rows = False, "", Counter[int]()

    def begin(self, request: Request, needs_latents: bool, scope: str) -> None:
        """For each point. Plans' identities hold within a `scope` only.

        Known runs keep no latents, so a method that judges pictures makes them again.
        """
        self._needs_latents, self._scope = needs_latents, scope
        self._rows.clear()
        for first in request.first:
            first.asked.clear()

    def rows_for(self, request: Request, image: int) -> int:
        """What the point would have taken for this image alone."""
        return self._rows[image] + len(request.first[image].asked)

    def _identity(self, plan: Plan) -> str | None:
        plain = plan.conditioning is None and plan.keeps_the_start and not plan.steer
        return PLAIN if plain else plan.identity and self._scope + plan.identity

    def find(self, image: int, plan: Plan) -> Output | None:
        known = self.made.get((image, identity), []) if (identity := self._identity(plan)) else []
        return next((made for made in known if _follows(made, plan)), None)

    def run(
        self, request: Request, plans: Mapping[int, Plan], on_frame: OnFrame
    ) -> Mapping[int, Output]:
        def counted(frames: Mapping[int, Frame]) -> Collection[int]:
            going_on = on_frame(frames)
            for image, frame in frames.items():
                rows = _rows_of(frame, plans[image], request)
                if frame.is_first and plans[image].keeps_the_start:
                    request.first[image].asked |= rows
                else:
                    self._rows[image] += len(rows)
                if not request.preserve_rng:
                    frame.measure()
            return going_on

        if request.preserve_rng:
            return super().run(request, plans, counted)
        known = {i: made for i, plan in plans.items() if (made := self.find(i, plan))}
        if known and not self._needs_latents:
            return _replay(request, known, counted)
        outputs = super().run(request, plans, counted)
        for image, made in outputs.items():
            self.made[image, self._identity(plans[image])].append(made)
        return outputs


def _replay(request: Request, known: dict[int, Output], on_frame: OnFrame) -> dict[int, Output]:
    for index in range(len(request.first[0].timesteps)):
        frames = {
            image: replace(
                request.first[image],
                before=made.trace[:index],
                step=made.trace[index],
                guidance=request.guidance,
                asked=set(),
            )
            for image, made in known.items()
        }
        if not (known := {image: known[image] for image in on_frame(frames)}):
            break
    return known
