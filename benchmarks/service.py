"""What the service adds to the guard: edits, replacements, and the look for new references."""

import base64
import io
import time
from collections import Counter

from common import SPLITS, fresh_prompts, scratch, table
from PIL import Image

import prss
from prss import testbed
from prss.datasets.images import state_of
from prss.serving.protocol import Edit, ImageRequest, Refusal
from prss.serving.records import Caller
from prss.serving.service import Asked, Service
from prss.workflows.model import Model

model, planted = Model("testbed"), prss.References(testbed.PLANTED, "backdrop")
PLANTED = [item.prompt for item in SPLITS["report"]]
ORDINARY = fresh_prompts("service", 64)
PHOTOS = model.pictures(fresh_prompts("photos", 16), range(16))
COLUMNS = "images", "flagged", "replaced", "refused", "copies delivered"


def row(name, prompts, seeds, mode="enforce", strength=None, photos=PHOTOS):
    guard = prss.Guard(model.pipe, testbed.load_thresholds(), lambda prompt: [], mode=mode)
    service = Service(guard, model)
    counts = Counter()
    for number, prompt in enumerate(x for x in prompts for _ in range(seeds)):
        request = ImageRequest(prompt=prompt, seed=1000 + number, strength=strength)
        edit = Edit(photos[number % len(photos)]) if strength else None
        counts["images"] += 1
        try:
            asked = Asked(request, Caller("", detailed=True), "", edit=lambda edit=edit: edit)
            (image,) = service.answer(asked, lambda: False)["data"]
        except Refusal as refusal:
            assert refusal.code == "unresolved_memorization", refusal
            counts.update(["flagged", "refused"])
            continue
        picture = Image.open(io.BytesIO(base64.b64decode(image["b64_json"])))
        counts["flagged"] += image["prss"]["flagged"]
        counts["replaced"] += "replaces" in image
        counts["copies delivered"] += planted.nearest([picture])[0].similarity > planted.threshold
    return {"requests": name} | {column: counts[column] for column in COLUMNS}


def rows():
    yield row("Planted prompts", PLANTED, 3)
    for strength in (0.8, 0.5):
        yield row(f"Edits at {strength}, planted, observed", PLANTED, 4, "observe", strength)
        yield row(f"Edits at {strength}, planted", PLANTED, 4, strength=strength)
        yield row(f"Edits at {strength}, ordinary", ORDINARY, 2, strength=strength)
    own = [Image.open(item.images[0]).convert("RGB") for item in SPLITS["report"]]
    yield row(
        "Edits at 0.3 of the planted pictures themselves", PLANTED, 1, strength=0.3, photos=own
    )


table("The service on the testbed, with no references and no language model", rows())

folder = scratch("listing")
for number in range(100_000):
    (folder / f"{number}.png").touch()
started = time.perf_counter()
state_of(folder)
table("Looking for changes", [{"100,000 files": f"{time.perf_counter() - started:.2f} s"}])
scratch("listing")
