"""Finished runs, kept so that a sweep's plan which would repeat one costs nothing."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from ...core.frame import Frame
from ...core.host import OnFrame, Output, Request
from ...core.plan import Plan
from ...hosts.diffusers.host import DiffusersHost


def _identity(plan: Plan) -> str | None:
    plain = plan.conditioning is None and plan.keeps_the_start and not plan.steer
    return "prompt" if plain else plan.identity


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


class RememberingHost(DiffusersHost):
    """For one request. A known run is shown to the detectors again from its trace."""

    def __init__(self, pipe: Any) -> None:
        super().__init__(pipe)
        self.made: dict[tuple[int, str | None], list[Output]] = defaultdict(list)
        # Stored runs keep none, so a method that judges pictures makes them again.
        self.needs_latents = False

    def find(self, image: int, plan: Plan) -> Output | None:
        known = self.made.get((image, identity), []) if (identity := _identity(plan)) else []
        usable = (made for made in known if made.latent is not None or not self.needs_latents)
        return next((made for made in usable if _follows(made, plan)), None)

    def run(
        self, request: Request, plans: Mapping[int, Plan], on_frame: OnFrame
    ) -> Mapping[int, Output]:
        if request.aside:
            return super().run(request, plans, on_frame)
        if known := {i: made for i, plan in plans.items() if (made := self.find(i, plan))}:
            return _replay(request, known, on_frame)

        def measured(frames: Mapping[int, Frame]) -> Collection[int]:
            for frame in frames.values():
                frame.measure()
            return on_frame(frames)

        outputs = super().run(request, plans, measured)
        for image, made in outputs.items():
            self.made[image, _identity(plans[image])].append(made)
        return outputs


def _replay(request: Request, known: dict[int, Output], on_frame: OnFrame) -> dict[int, Output]:
    for index in range(len(request.first[0].timesteps)):
        frames = {
            image: replace(
                request.first[image],
                before=made.trace[:index],
                step=made.trace[index],
                guidance=request.guidance,
            )
            for image, made in known.items()
        }
        if not (known := {image: known[image] for image in on_frame(frames)}):
            break
    return known
