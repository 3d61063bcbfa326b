"""A copy snaps back: its prompt restores it from noise far better than the empty prompt does."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter

from torch import Tensor

from ..core.case import Case, Detector, Reading
from ..core.equations import finite
from ..core.host import Host, Output, Request
from ..core.latents import GRID, planes
from ..core.plan import STOCK
from ..core.snapping import Snapping
from .restoration import HEAVY, LIGHT, Picture, cells, gains, restorations

# A template is copied in part, so only the places that fit best count.
BEST_CELLS = round(0.3 * GRID**2)
# The share of ordinary pictures that a glance passes on to the whole check.
CLOSER_LOOK = 0.1

Measuring = Callable[[Host, Request, Sequence[Picture]], list[list[float]]]


def _restored(
    host: Host, request: Request, pictures: Sequence[Picture], level: float, signs: Sequence[int]
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each picture, by its prompt and by none. No LoRA is on, so the base's calibration holds."""
    both = [*pictures, *(picture._replace(prompt="") for picture in pictures)]
    found = restorations(host, request, both, level, signs=signs)
    own = (planes(picture.latent, request.conditions) for picture in pictures)
    return zip(own, found, found[len(pictures) :], strict=False)


def _gain(ours: Tensor, theirs: Tensor) -> float:
    return finite(gains(ours, theirs)[:BEST_CELLS].mean().item())


def glances(host: Host, request: Request, pictures: Sequence[Picture]) -> list[list[float]]:
    """From two rows: the gain in error, and how much the prompt changes, where it does most."""
    return [
        [_gain(p - x, u - x), cells(p - u).log().flatten().topk(GRID**2 // 2).values.mean().item()]
        for x, p, u in _restored(host, request, pictures, LIGHT, (1,))
    ]


def measures(host: Host, request: Request, pictures: Sequence[Picture]) -> list[list[float]]:
    """From those and six more: the gains in error and in spread, at each of two levels."""
    light, heavy = (
        [
            [_gain(p - x, u - x), _gain(p.diff(dim=0), u.diff(dim=0))]
            for x, p, u in _restored(host, request, pictures, level, (1, -1))
        ]
        for level in (LIGHT, HEAVY)
    )
    return [one + other for one, other in zip(light, heavy, strict=True)]


def _scores(
    outputs: Mapping[Case, Output], measuring: Measuring, ordinary: Snapping
) -> dict[Case, float]:
    asked = [
        (case, Picture(case.image, output.latent, prompt))
        for case, output in outputs.items()
        if output.latent is not None
        for prompt in output.prompts
    ]
    if not asked:
        return {}
    cases, pictures = zip(*asked, strict=True)
    scores = ordinary.score(measuring(cases[0].host, cases[0].as_calibrated, pictures)).tolist()
    # In rising order, so that a case with several prompts keeps its highest.
    return dict(sorted(zip(cases, scores, strict=True), key=itemgetter(1)))


@dataclass(frozen=True)
class Glance(Detector):
    """It flags nothing. It spares a plainly new picture the rows of `SnapBack`."""

    name = "glance"

    def on_outputs(self, outputs: Mapping[Case, Output]) -> Mapping[Case, Reading]:
        if not outputs or not (ordinary := next(iter(outputs)).limits.ordinary_pictures.glance):
            return {}
        return {
            case: Reading(x, None, "") for case, x in _scores(outputs, glances, ordinary).items()
        }


@dataclass(frozen=True)
class SnapBack(Detector):
    """A retry is held to the score that `retry_rate` of ordinary runs exceed."""

    name = "picture"
    retry_rate: float = 0.05

    def on_outputs(self, outputs: Mapping[Case, Output]) -> Mapping[Case, Reading]:
        if not (outputs := {case: x for case, x in outputs.items() if _needs_a_look(case)}):
            return {}
        scores = _scores(outputs, measures, next(iter(outputs)).limits.ordinary_pictures)
        return {case: self._read(case, score) for case, score in scores.items()}

    def _read(self, case: Case, score: float) -> Reading:
        limit = case.limits.joint_limit(0 if case.plan is STOCK else self.retry_rate)
        reason = f"the picture snaps back by {score:.3g}, above {limit:.3g}"
        return Reading(score, limit, reason, among=case.limits.ordinary_pictures.scores)


def _needs_a_look(case: Case) -> bool:
    """Whoever accepts more false alarms gets more looks too."""
    glance, ordinary = case.readings[-1].get(Glance.name), case.limits.ordinary_pictures.glance
    share = max(CLOSER_LOOK, 5 * (case.limits.false_alarms or 0))
    if not glance or not ordinary or share >= 1:
        return True
    return glance.score > ordinary.scores[int((1 - share) * (len(ordinary.scores) - 1))]
