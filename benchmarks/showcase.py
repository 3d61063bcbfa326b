"""Draws docs/photographs.png: python benchmarks/showcase.py. It needs the zoo's real photographs.

The columns are the first seeds whose unguarded image is a copy, whatever the guard made of it.
"""

from itertools import islice

from PIL import Image, ImageDraw
from zoo import guard_for
from zoo_models import Setting, correlations
from zoo_rows import rows

from prss.core.randomness import seed_for

COLUMNS, SIDE, LABELS, LINE = 6, 96, 110, 18


def panel(title: str, setting: Setting) -> Image.Image:
    model, prompts = setting.model, setting.prompts[:1]
    seeds = (seed_for("report", number) for number in range(256))
    drawn = ((seed, model.pictures(prompts, [seed])[0]) for seed in seeds)
    seeds, copies = zip(
        *islice((x for x in drawn if setting.judge(x[1:])[0]), COLUMNS), strict=True
    )
    result = guard_for(setting, "auto")(**model.call(prompts * COLUMNS, seeds))
    nearest = setting.training[correlations(setting.training, None, copies).argmax(1)]
    sources = [Image.fromarray(x) for x in (255 * nearest).round().byte().numpy()]

    sheet = Image.new("RGB", (LABELS + COLUMNS * SIDE, 3 * SIDE + 3 * LINE), "white")
    draw = ImageDraw.Draw(sheet)
    draw.text((4, 2), title, "black", font_size=13)
    lines = {"Training image": sources, "No guard": copies, "Guarded": result.images}
    for row, (name, pictures) in enumerate(lines.items()):
        draw.text((4, (top := LINE + row * SIDE) + SIDE // 2 - 8), name, "black", font_size=13)
        for column, picture in enumerate(pictures):
            large = picture.resize((SIDE - 2, SIDE - 2), Image.Resampling.NEAREST)
            sheet.paste(large, (LABELS + column * SIDE, top))
    for column, report in enumerate(result.reports):
        draw.text((LABELS + column * SIDE, LINE + 3 * SIDE), report.status, "black", font_size=13)
    return sheet


titles = {"LoRA of photographs": "A LoRA of the model of photographs"}
titles["DDPM"] = "google/ddpm-cifar10-32, fine-tuned on six photographs"
panels = [panel(title, rows("report")[name]()) for name, title in titles.items()]
whole = Image.new("RGB", (panels[0].width, 2 * panels[0].height))
for number, each in enumerate(panels):
    whole.paste(each, (0, number * each.height))
whole.save("docs/photographs.png", optimize=True)
