"""An audit's page, its findings as JSON, and the files to de-duplicate."""

from dataclasses import asdict
from pathlib import Path

from ...io.drawing import data_url, write_page
from ...io.files import replacing, write_document
from ...io.images import read_image
from .audit import Audit, Findings
from .rates import copy_rate

FORMAT_VERSION = 1
COPIES_SHOWN = 200
GROUPS_SHOWN = 50


def write_report(audit: Audit, findings: Findings) -> None:
    folder, references = audit.job.folder, audit.references
    rate = copy_rate([findings.suspicious, findings.rest])
    content = asdict(findings) | {
        "model": audit.model.name,
        "loras": list(audit.model.lora or ()),
        "descriptor": references.descriptor.identity,
        "method": audit.guard.method,
        "training_images": len(references.paths),
        "unreadable": references.unreadable,
        "uncaptioned": len(audit.dataset.uncaptioned),
        "copy_rate": dict(zip(("estimate", "low", "high"), rate, strict=True)),
    }
    write_document(folder / "audit.json", "audit", FORMAT_VERSION, content, indent=1)
    with replacing(folder / "duplicates.txt") as scratch:
        extras = (f"{path}\n" for group in findings.duplicates for path in group[1:])
        scratch.write_text("".join(extras), "utf-8", "surrogateescape")
    write_page(
        folder / "report.html",
        "audit.html",
        **content,
        picture=lambda path: data_url(read_image(Path(path))),
        made=lambda name: data_url(read_image(folder / name)),
        copies_shown=COPIES_SHOWN,
        groups_shown=GROUPS_SHOWN,
    )
