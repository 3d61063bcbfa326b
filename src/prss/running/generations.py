"""Finished runs, kept so that a plan which would repeat one costs nothing."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from ..core.reports import Step
from ..method.case import Plan


@dataclass(eq=False)
class Generation:
    """`image` is None where only the trace was kept."""

    trace: list[Step]
    image: Any = None
    nsfw: bool | None = None

    def follows(self, plan: Plan) -> bool:
        """Whether the plan's rule would have steered exactly as this run was steered."""
        magnitudes: list[float] = []
        for step in self.trace:
            weight: float | None = 0.0
            if plan.rule:
                if step.magnitude is None:
                    return False
                magnitudes.append(step.magnitude)
                weight = plan.rule(step.timestep, magnitudes)
            if weight != (step.weight if step.guided else None):
                return False
        return True


def _identity(plan: Plan) -> str | None:
    return "prompt" if plan.conditioning is None and plan.latent is None else plan.identity


class Generations:
    def __init__(self) -> None:
        self.by_start: dict[tuple[int, str | None], list[Generation]] = defaultdict(list)

    def add(self, image: int, plan: Plan, generation: Generation) -> None:
        self.by_start[image, _identity(plan)].append(generation)

    def find(self, image: int, plan: Plan) -> Generation | None:
        if (identity := _identity(plan)) is None:
            return None
        return next((run for run in self.by_start[image, identity] if run.follows(plan)), None)
