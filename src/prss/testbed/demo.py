"""Training images of the testbed, beside their copies and the guarded outputs."""

from pathlib import Path

from ..datasets.images import read_image
from ..datasets.training_sets import read_dataset
from ..options import DescriptorOptions, GuardOptions, ParaphraseOptions
from ..store.drawing import Cell, picture_grid, save_figure
from ..store.files import unused_path
from ..workflows.guarding import descriptor_for, guard_for
from ..workflows.model import Model
from . import PLANTED

PROMPTS_OF_EACH_KIND = 2


def demo(model: Model, method: str | None, out: Path) -> tuple[list[tuple[str, ...]], str, Path]:
    """Draws the picture. Returns a line for each prompt, the legend and the picture's path."""
    descriptor_options = DescriptorOptions()
    guard = guard_for(GuardOptions(method), model, ParaphraseOptions(), descriptor_options)
    descriptor, planted = descriptor_for(descriptor_options, model), read_dataset(PLANTED).items
    items = [
        item
        for kind in ("global", "local")
        for item in [each for each in planted if each.kind == kind][:PROMPTS_OF_EACH_KIND]
    ]
    prompts, seeds = [item.prompt for item in items], range(model.seed, model.seed + len(items))
    guarded, unguarded = guard(**model.call(prompts, seeds)), model.generate(prompts, seeds).images

    rows = []
    lines: list[tuple[str, ...]] = []
    for item, before, after, report in zip(
        items, unguarded, guarded.images, guarded.reports, strict=True
    ):
        source = read_image(item.images[0])
        embeddings = descriptor.embed([source, before, after])
        was, now = (embeddings[1:] @ embeddings[0]).tolist()
        first = report.magnitude, report.trace[0].magnitude
        cells: list[Cell] = [
            (source, "whole image planted" if item.kind == "global" else "top half planted"),
            (before, f"similarity {was:.2f}\nmagnitude {first[0]:.1f}"),
            (after, f"similarity {now:.2f}\nmagnitude {first[1]:.1f}, {report.status}"),
        ]
        rows.append((item.prompt, cells))
        lines.append(
            (
                item.prompt,
                f"{first[0]:.1f} -> {first[1]:.1f}",
                f"{was:.2f} -> {now:.2f}",
                report.status,
            )
        )

    figure = picture_grid(["Training image", "Unguarded", f"Guarded ({guard.method})"], rows)
    legend = (
        f"The testbed, not Stable Diffusion. A similarity above {descriptor.threshold} is a copy."
    )
    figure.supxlabel(legend, fontsize=9, color="0.3")
    save_figure(figure, path := unused_path(out / "demo.png"))
    return lines, legend, path
