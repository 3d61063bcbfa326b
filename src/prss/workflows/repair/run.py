"""Trains a LoRA anew on what its pictures have in common, and audits the result."""

import filecmp
import gc
import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ...copies.references import References
from ...core.errors import InputError, RepairError
from ...datasets.archives import stamp_of
from ...datasets.captions import Wording
from ...datasets.prompts import check_prompt
from ...datasets.training_sets import read_dataset
from ...hosts.diffusers.lora.training import check_trainable
from ...runtime.pretrained import pick_device
from ...runtime.progress import console
from ...store.files import digest, replacing, sampled_digest
from ...store.jobs import Job
from ..audit.conclusions import account
from ..audit.reading import read_as_trained, recorded_in
from ..audit.run import audit
from ..audit.settings import settings_from
from ..findings.earlier import reports_in
from ..findings.names import Names, last_names
from ..guarding import descriptor_for, split_options
from ..model import AnyPath
from .masks import given_masks, write_masks
from .retraining import GROUNDS, Retraining
from .verdict import RepairResult, judged, retold

AUDITED = 128


def _check_out(lora: Path, out: Path, folder: Path) -> None:
    if not lora.is_file():
        raise InputError(f"--lora must be one file, and {lora} is not.")
    check_trainable(lora)
    if out.suffix.lower() != lora.suffix.lower():
        raise InputError(
            f"The result has the format of {lora.name}, so --out must end in {lora.suffix}."
        )
    own = folder / "unaudited" / out.name
    if out.exists() and not (own.exists() and filecmp.cmp(out, own, shallow=False)):
        raise InputError(f"{out} is there already, and is never written over. Give another --out.")


def repair(
    model: Any,
    pictures: AnyPath,
    *,
    lora: AnyPath,
    out: AnyPath = "fixed.safetensors",
    prompt: str | None = None,
    trigger: str | None = None,
    masks: AnyPath | None = None,
    kind: str | None = None,
    train_steps: int | None = None,
    learning_rate: float | None = None,
    images: int = AUDITED,
    test_prompt: Sequence[str] | None = None,
    clip: str | None = None,
    hide_pictures: bool = False,
    **options: Any,
) -> RepairResult:
    """`model` is a name, or a pipeline that has no LoRA. `options` are the audit's others.

    The work and the report go into the folder OUT-repair, and an interrupted repair resumes.
    `out` is written only if the result passes its audit. Otherwise `RepairError` is raised.
    """
    given, file = Path(lora), Path(out)
    job = Job(file.with_name(f"{file.stem}-repair"), "repair", last_names)
    _check_out(given, file, job.folder)
    if kind not in (None, *GROUNDS):
        raise InputError(f"--kind is subject or style, not {kind!r}.")
    if min(images, train_steps or 1) < 1 or not 0 < (learning_rate or 0.5) < 1:
        raise InputError(
            "--images and --train-steps must be at least 1, and --learning-rate below 1."
        )
    test_prompt = [test_prompt] if isinstance(test_prompt, str) else test_prompt
    for text in filter(None, (prompt, trigger, *(test_prompt or ()))):
        check_prompt(text)
    base, _, descriptor_options = split_options(model, options | {"safety_checker": False})
    descriptor = descriptor_for(descriptor_options, base)
    job.check_folder()
    path, loras = Path(pictures).resolve(), [os.fspath(given)]
    recorded = recorded_in(settings_from(loras, []), loras)
    dataset = read_as_trained(job, path, None, None, Wording(prompt, trigger), recorded)
    known = References(dataset.pictures, descriptor, lenient=True, training_set=True).required()
    if problems := account(dataset, known, [])[1]:
        raise InputError(f"The result could not be audited. {problems[0]}")
    names, own = Names(path, dataset.pictures), given_masks(dataset, Path(masks) if masks else None)
    captions: dict[Path, list[str]] = {}
    for item in dataset.items:
        for picture in item.images:
            captions.setdefault(picture, []).append(item.prompt)

    def masked(_: list[None]) -> list[dict[str, Any]]:
        return [
            {
                "has_subject": write_masks(
                    known.paths, own, names, job.folder / "masks", descriptor.device
                )
            }
        ]

    stamps = list(map(stamp_of, own.values()))
    job.pin(
        lora_digest=sampled_digest(given),
        set_digest=digest([known.identity[1], [*captions.values()], stamps]),
        kind=kind,
    )
    has_subject = kind != "style" and job.stage("masking", [None], masked, 1)[0]["has_subject"]
    kind = kind or ("subject" if has_subject else "style")
    console.print(f"The LoRA is repaired as one of a {kind}. The work is in {job.folder}.")
    candidate = job.folder / "unaudited" / file.name
    base.later_loras = loras
    with base.at_inference(), base.borrowed():
        work = Retraining(job, base.with_loras(loras), given, captions, names, known)
        work.train(kind, train_steps, learning_rate, images, candidate)
    options.pop("generator", None)
    options["seed"] = base.seed + 1
    # The audit loads the model as a user will.
    del base, work
    gc.collect()
    audited = audit(
        model,
        path,
        prompt,
        trigger=trigger,
        lora=[given, candidate],
        out=job.folder / "audit",
        suspects=images,
        images=-(-images // min(len(dataset.items), images)),
        sample=1,
        test_prompt=test_prompt,
        clip=clip,
        deep=True,
        hide_pictures=hide_pictures,
        _retell=partial(retold, name=file.name),
        **options,
    )
    if (result := judged(audited, candidate)).faults:
        raise RepairError(
            f"The repair failed. {' '.join(result.faults)} See {audited.report}.", result
        )
    with replacing(file) as scratch:
        shutil.copyfile(candidate, scratch)
    return replace(result, path=file)


def only_masks(pictures: Path, masks: Path | None, folder: Path, device: str | None) -> bool:
    """For those who would rather train again themselves. Says whether the set has a subject."""
    if folder.is_file() or any(folder.glob("*")):
        raise InputError(f"{folder} is not empty, and no mask is written over. Give another --out.")
    path = pictures.resolve()
    dataset = read_dataset(path, wording=Wording(""), ignored=reports_in([path]))
    names = Names(path, dataset.pictures)
    return write_masks(
        dataset.pictures, given_masks(dataset, masks), names, folder, pick_device(device)
    )
