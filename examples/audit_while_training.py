"""Audits a LoRA at each checkpoint of its training: python examples/audit_while_training.py

It teaches the testbed six pictures under one caption, in a few minutes on a CPU. For a real
model, put the `prss.audit` call where your own script saves or validates.
"""

from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model_state_dict
from PIL import Image
from torch.nn.functional import mse_loss

import prss
from prss import testbed

PROMPT = "a photo of a sks bag"
PICTURES = Path("pictures")
LAYERS = ["to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2", "conv1", "conv2"]


def train(steps: int = 600, every: int = 150, images: int = 32, sampling_steps: int = 20) -> None:
    torch.manual_seed(0)
    pipe = testbed.load_pipeline()
    # Stand-ins for photographs of a subject.
    PICTURES.mkdir(exist_ok=True)
    subject = pipe("a green bag", num_images_per_prompt=6, num_inference_steps=sampling_steps)
    for number, picture in enumerate(subject.images):
        picture.save(PICTURES / f"{number}.png")

    with torch.no_grad():
        pixels = pipe.image_processor.preprocess([*map(Image.open, sorted(PICTURES.iterdir()))])
        latents = pipe.vae.encode(pixels).latent_dist.mean * pipe.vae.config.scaling_factor
        text = pipe.encode_prompt(PROMPT, "cpu", len(latents), False)[0]
    lora = LoraConfig(r=8, lora_alpha=8, target_modules=LAYERS)
    pipe.unet.requires_grad_(False).train().add_adapter(lora)
    optimizer = torch.optim.AdamW([x for x in pipe.unet.parameters() if x.requires_grad], lr=3e-3)

    for step in range(1, steps + 1):
        noise, timesteps = torch.randn_like(latents), torch.randint(1000, (len(latents),))
        predicted = pipe.unet(pipe.scheduler.add_noise(latents, noise, timesteps), timesteps, text)
        target = pipe.scheduler.get_velocity(latents, noise, timesteps)
        mse_loss(predicted.sample, target).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % every == 0:
            weights = get_peft_model_state_dict(pipe.unet)
            pipe.save_lora_weights("checkpoints", weights, weight_name=f"bag-{step}.safetensors")

            audit = prss.audit(
                pipe, PICTURES, prompt=PROMPT, images=images, guidance_scale=4, steps=sampling_steps
            )
            (now,) = audit.settings
            copied = ", ".join(path.name for path in audit.copied) or "none"
            print(f"Step {step}: {now.copies} of {now.images} images are copies. Copied: {copied}")


if __name__ == "__main__":
    train()
