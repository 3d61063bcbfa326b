"""Whether a repair worked, from the audit of the file before and after."""

from dataclasses import dataclass, replace
from pathlib import Path

from ..audit import recommending
from ..audit.advice import GUESSED, black_images
from ..audit.result import AuditResult, Outcome
from ..findings.words import count

# Of the old file's likeness, so much must be left.
KEPT = 0.75


@dataclass(frozen=True)
class RepairResult:
    """`before` and `after` are the two files at strength 1. `faults` says why it was not kept."""

    path: Path
    audit: AuditResult
    before: Outcome
    after: Outcome
    faults: list[str]

    @property
    def copies_remain(self) -> bool:
        return any(_holds_copies(x) for x in self.audit.settings if x.order == self.after.order)


def _holds_copies(outcome: Outcome) -> bool:
    hidden = any(probe.finds_hidden_copies for probe in outcome.probes)
    return bool(outcome.copies or outcome.close or hidden)


def judged(audit: AuditResult, path: Path) -> RepairResult:
    before, after = (x for x in audit.settings if x.scale == 1)
    faults = []
    for x in (x for x in audit.settings if x.order == after.order):
        if x.copies or x.close:
            found = f"{x.copies + x.close:,} of {count(x.images, 'image')}"
            faults.append(f"At strength {x.scale:g}, {found} copied a picture or came close.")
        elif ways := [probe.way for probe in x.probes if probe.finds_hidden_copies]:
            faults.append(f"The pictures can still be brought back {ways[0]}.")
    was, now = (x.quality.likeness if x.quality else 0 for x in (before, after))
    if now < KEPT * was or not now or (after.lacks_the_subject and now < recommending.FLOOR):
        faults.append(f"The subject is lost: its likeness is {now:.0%}, and was {was:.0%}.")
    black = sum(x.black for x in audit.settings if x.order == after.order)
    return RepairResult(path, audit, before, after, faults + black_images(black))


def retold(audit: AuditResult, name: str) -> AuditResult:
    """The audit's page, with the repair's verdict."""
    found = judged(audit, Path(name))
    before, after, quality = found.before, found.after, found.after.quality
    if found.faults:
        verdict = "The repair failed, so don't publish its file."
        steps = [
            *found.faults,
            "Check the trigger word and the masks. Give your own with --masks and a new --out.",
        ]
        return replace(audit, verdict=verdict, next_steps=steps, recommended=None, _tone="copies")
    verdict = (
        f"{name} drew no copy in {count(after.images, 'image')}. The old file drew "
        f"{before.copies:,} in {before.images:,}."
    )
    steps = ["Compare the two files' images in the report. A repair keeps the subject's poses."]
    steps += [step for step in audit.next_steps if step.startswith(GUESSED)]
    if weak := recommending.faults(quality):
        steps.append(f"At strength 1, {', and '.join(weak)}. Audit it with --lora-scale 0.5,0.75.")
    if quality and quality.ignored:
        steps.append(f"It never followed “{quality.ignored[0]}”.")
    best = None if weak else after
    return replace(audit, verdict=verdict, next_steps=steps, recommended=best, _tone="clear")
