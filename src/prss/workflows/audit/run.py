"""Finds the training images that a model reproduces, and the settings at which it doesn't."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ...copies.duplicates import duplicate_groups
from ...copies.references import References
from ...core.conditions import Lora
from ...core.errors import InputError
from ...datasets.captions import Wording
from ...datasets.prompts import check_prompt
from ...runtime.progress import console
from ...store.jobs import Job, is_first_process
from ..findings.duplicates import grouped
from ..findings.earlier import lost_findings
from ..findings.names import Names, last_names
from ..guarding import descriptor_for, paraphraser_for, split_options
from ..model import AnyPath
from ..options import listed
from .auditor import Auditor
from .checkpoints import passed_over
from .conclusions import account, conclude
from .examined import examined
from .following import rivals_of, subject_of
from .quality import FIRST_LOOK
from .reading import read_as_trained, recorded_in
from .report import DOCUMENT, write_report
from .result import AuditResult
from .search import Search
from .settings import settings_from
from .suspected import audit_without_a_set, prompts_for
from .trials import planned_images

IMAGES_A_CAPTION = 4
# A few captions get more each, since 0 copies in 64 is what puts the rate under about 5%.
FEWEST_IMAGES = 64
# People turn a weak LoRA up, so a deep audit goes this far.
HIGHEST_STRENGTH = 1.5


def _duplicates(job: Job, known: References) -> list[list[str]]:
    def search(_: list[None]) -> list[dict[str, Any]]:
        return [{"firsts": duplicate_groups(known.search, known.descriptor.duplicate_threshold)}]

    firsts = job.stage("comparing", [None], search, 1)[0]["firsts"]
    return [list(map(str, group)) for group in grouped(known, firsts)]


def _total(settings: int, each: int, kind: Search) -> str:
    if kind == "all":
        return f"The audit draws about {settings * each:,} images."
    least = settings * min(FIRST_LOOK, each) + max(each - FIRST_LOOK, 0)
    return (
        f"The audit draws at least {least:,} images, and about {settings * each:,} at most: "
        f"{each:,} for a setting that it tests in full, and fewer once one has copied."
    )


def audit(
    pipe: Any,
    dataset: AnyPath | None = None,
    prompt: str | Sequence[str] | None = None,
    *,
    trigger: str | None = None,
    lora: AnyPath | Sequence[AnyPath] | None = None,
    lora_scale: float | str | Sequence[float | str] | None = None,
    out: AnyPath | None = None,
    references: AnyPath | None = None,
    column: str | None = None,
    suspects: int = 200,
    images: int | None = None,
    sample: int = 300,
    noises: int = 1,
    scan_steps: int = 1,
    calibrate: bool | None = None,
    index: AnyPath | None = None,
    batch_size: int = 16,
    hide_pictures: bool = False,
    test_prompt: Sequence[str] | None = None,
    clip: str | None = None,
    sweep: bool = False,
    deep: bool = False,
    _retell: Callable[[AuditResult], AuditResult] | None = None,
    **options: Any,
) -> AuditResult:
    """`pipe` is a pipeline or a model's name, and `prompt` the caption of images that have none.

    With no `dataset`, it draws from each `prompt`, and reports the pictures that keep coming back.
    `options` are the command's others, such as `descriptor`, and the pipeline's own arguments.
    With `out`, the report is written there, and an interrupted audit resumes.
    """
    # With `_retell`, a repair compares its two files, and gives its own verdict on them.
    if min(suspects, 1 if images is None else images, sample, noises, scan_steps, batch_size) < 1:
        raise InputError("The counts of captions, images, noises and steps must be at least 1.")
    prompts = [prompt] if isinstance(prompt, str) else list(prompt or ())
    test_prompt = [test_prompt] if isinstance(test_prompt, str) else test_prompt
    for text in [*prompts, *([] if trigger is None else [trigger]), *(test_prompt or ())]:
        check_prompt(text)
    if dataset is not None and len(prompts) > 1:
        raise InputError("With a training set, give one --prompt: the caption that was trained on.")
    if dataset is None and (references or column or options.get("image") is not None):
        raise InputError("--references, --column and --image need the training set as DATASET.")
    if dataset is None and (deep or test_prompt):
        raise InputError("--deep and --test-prompt need the training set as DATASET.")
    loras = [os.fspath(x) for x in ([lora] if isinstance(lora, str | os.PathLike) else lora or ())]
    is_named = isinstance(pipe, str | os.PathLike)
    model, paraphrase_options, descriptor_options = split_options(
        pipe, options | {"lora": loras * is_named, "safety_checker": False}
    )
    scales = listed(lora_scale, float)
    if scales and model.is_named and not loras:
        raise InputError("--lora-scale needs a --lora.")
    if deep and any(Lora.parse(lora).name == lora for lora in loras):
        scales = [*(scales or [1.0]), HIGHEST_STRENGTH]
    settings = settings_from(loras, scales)
    if not (loras or scales or model.is_named) and (held := model.conditions.loras):
        settings = [replace(settings[0], scale=max((x.scale for x in held), key=abs))]
    compared = len(settings) > 1 or bool(scales) or bool(loras and not is_named)
    if loras:
        own, later = list(settings[0].loras), compared or dataset is None
        model = replace(model, lora=None if later else own, later_loras=own, plugin=None)
    if dataset is None:
        prompts = prompts_for(prompts, trigger, settings) if model.takes_prompt else [""]
        return audit_without_a_set(
            model,
            settings,
            prompts,
            descriptor_options,
            images,
            batch_size,
            out,
            loras,
            hide_pictures,
        )
    paraphraser_for(paraphrase_options, model)

    with ExitStack() as stack:
        job = Job(Path(out or stack.enter_context(TemporaryDirectory())), "audit", last_names)
        job.check_folder()
        earlier, path = job.settings(), Path(dataset)
        # The hub's cache links a table to a file that has no suffix.
        path = path.parent.resolve() / path.name if path.is_file() else path.resolve()
        wording = Wording(next(iter(prompts), None), trigger) if model.takes_prompt else Wording("")
        training = read_as_trained(
            job,
            path,
            Path(references).resolve() if references else None,
            column,
            wording,
            recorded_in(settings, loras),
        )
        if descriptor_options == type(descriptor_options)() and "images_digest" in earlier:
            descriptor_options.descriptor = earlier["images_digest"][0]["name"]
        with job.lock("preparing"):
            known = References(
                training.pictures,
                descriptor_for(descriptor_options, model),
                index=index,
                lenient=True,
                training_set=True,
            ).required()
        names = Names(path, training.pictures)
        if job.has_begun("generating") and "safety_checker" not in earlier and model.has_checker:
            raise InputError(f"{job.folder} was audited with a safety checker. Give another --out.")
        job.pin(images_digest=known.identity, safety_checker=False)

        usual = max(IMAGES_A_CAPTION, -(-FEWEST_IMAGES // min(len(training.items), suspects)))
        counts = {"suspects": suspects, "images": images or earlier.get("images", usual)}
        counts |= {"sample": sample, "batch_size": batch_size}
        if calibrate is None:
            # Thresholds only count the flagged captions that there was no room to draw.
            calibrate = len(training.items) > suspects or (job.folder / "calibrating").exists()
        duplicates = _duplicates(job, known)
        run = Auditor(
            job,
            training,
            known,
            names,
            duplicates,
            paraphrase_options,
            counts,
            (noises, scan_steps),
            calibrate,
        )
        stack.enter_context(model.at_inference())
        stack.enter_context(model.borrowed() if loras else nullcontext())
        if deep:
            # It refuses a model that it can't probe, and should do so before the images are drawn.
            model.denoiser()
        each = planned_images(len(training.items), suspects, counts["images"], sample)
        kind: Search = "all" if sweep or len(settings) == 1 else "each" if _retell else "best"
        console.print(_total(len(settings), each if model.takes_prompt else sample, kind))
        rivals = rivals_of(test_prompt, subject_of(training, trigger)) if model.takes_prompt else {}
        looks, method = run.yardstick(model, compared, rivals, clip), None
        if compared:
            found = run.compared(model, looks, settings, kind)
        else:
            findings, method = run.alone(model, looks)
            found = [findings]
        probed = run.probed(model, settings, found, kind, compared) if deep else {}

        files, problems = account(training, known, found)
        problems += passed_over(loras)
        lines = [findings.images for findings in found]
        sources = {Path(x["source"]) for own in lines for x in own if x["verdict"] != "new"}
        sources |= {Path(x) for group in duplicates if sources & {*map(Path, group)} for x in group}
        writes = out and is_first_process()
        lost = lost_findings(job.folder / DOCUMENT, map(names.of, sources)) if writes else []
        page = job.folder / "report.html" if out else None
        result = conclude(
            settings, found, probed, training, duplicates, files, problems, lost, page
        )
        result = _retell(result) if _retell else result
        if writes:
            about = {
                "model": last_names(model.name),
                "loras": [Path(lora).name for lora in loras],
                "dataset": (path if path.is_dir() else path.parent).name,
                "examined": examined(found[0].drawn_with, settings),
                "method": method,
                "training_images": len(known.paths),
                "captions": len(training.items),
                "unreadable": [f"{names.of(x)}: {cause}" for x, cause in known.causes.items()],
                "uncaptioned": len(training.uncaptioned),
            }
            write_report(
                job.folder,
                result,
                lines,
                [x.tests for x in found],
                about,
                known,
                hide_pictures,
                names,
            )
    return result
