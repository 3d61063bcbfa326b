"""How much the testbed copies, and whether a descriptor can tell."""

from collections.abc import Iterator
from typing import Any

import torch
from common import PLANTS, fresh_prompts, table
from PIL.Image import Image

from prss import References, testbed
from prss.copies.descriptors import Descriptor
from prss.datasets.images import read_image
from prss.runtime.progress import batched
from prss.testbed.recipe.corpus import FASHION_MNIST, build_corpus
from prss.workflows.evaluate.metrics import detection

pipe, generator = testbed.load_pipeline(), torch.Generator().manual_seed(1)


def generate(prompts: list[str]) -> list[Image]:
    settings = {"generator": generator, "num_inference_steps": testbed.STEPS}
    return [image for batch in batched(prompts, 32) for image in pipe(batch, **settings).images]


def copy_rates() -> Iterator[dict[str, Any]]:
    references = References(testbed.PLANTED, "backdrop")
    groups = {
        kind: [x.prompt for x in PLANTS if x.kind == kind] * 8 for kind in ("global", "local")
    }
    for kind, prompts in (groups | {"ordinary": fresh_prompts("copy rate", 400)}).items():
        copies = sum(
            m.similarity > references.threshold for m in references.nearest(generate(prompts))
        )
        yield {"prompts": kind, "images": len(prompts), "copies": f"{copies / len(prompts):.1%}"}


@torch.no_grad()
def separation() -> Iterator[dict[str, Any]]:
    """Both classes are known by construction, so no descriptor has a say in the labels.

    Copies: other training variants of a local plant, and global plants, through the VAE.
    Others: training images of the same colour and garment, through the VAE.
    """

    def through_vae(images: torch.Tensor) -> list[Image]:
        decoded = pipe.vae.decode(pipe.vae.encode(images).latent_dist.mean).sample
        return list(pipe.image_processor.postprocess(decoded))

    corpus, pairs = build_corpus(FASHION_MNIST, seed=0), []
    for item, plant in zip(PLANTS, corpus.plants, strict=True):
        alike = (corpus.colours == plant.meaning.colour) & (
            corpus.garments == plant.meaning.garment
        )
        copies, others = through_vae(plant.images[-2:]), through_vae(corpus.images[alike][:6])
        pairs.append((read_image(item.images[0]), copies, others))
    for name in ("backdrop", "dinov2"):
        descriptor, positive, negative = Descriptor(name, threshold=0.8), [], []
        for source, copies, others in pairs:
            first, *rest = descriptor.embed([source, *copies, *others])
            cosines = [float(first @ each) for each in rest]
            positive += cosines[: len(copies)]
            negative += cosines[len(copies) :]
        auc = detection([True] * len(positive) + [False] * len(negative), positive + negative)[
            "auc"
        ]
        yield {
            "descriptor": name,
            f"lowest of {len(positive)} copies": f"{min(positive):.2f}",
            f"highest of {len(negative)} others": f"{max(negative):.2f}",
            "AUC": f"{auc:.3f}",
        }


table("Unguarded copies on the testbed", copy_rates())
table("Known copies against other images of the same colour and garment", separation())
