"""The optimisation loop that all three networks share."""

import random
from collections.abc import Callable
from pathlib import Path

import torch
from rich.progress import track
from torch import Tensor, nn

CHECKPOINT_EVERY = 250


def fit(
    model: nn.Module,
    loss_of: Callable[[random.Random], Tensor],
    *,
    steps: int,
    lr: float,
    seed: int,
    checkpoint: Path,
) -> None:
    """Train with AdamW over one cycle. Each step has its own seed, so a resumed run is the same."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, total_steps=steps, pct_start=0.1)
    done = 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        schedule.load_state_dict(saved["schedule"])
        done = saved["done"]

    model.train()
    for step in track(range(done, steps), f"Training the {checkpoint.stem}"):
        rng = random.Random(f"{seed}/{checkpoint.stem}/{step}")
        torch.manual_seed(rng.getrandbits(63))
        loss = loss_of(rng)
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if (step + 1) % CHECKPOINT_EVERY == 0 or step + 1 == steps:
            state = {
                "model": model.state_dict(),
                "optimizer": optimizer.state_dict(),
                "schedule": schedule.state_dict(),
                "done": step + 1,
            }
            torch.save(state, checkpoint.with_suffix(".partial"))
            checkpoint.with_suffix(".partial").replace(checkpoint)
            print(f"{checkpoint.stem}: step {step + 1} of {steps}, loss {loss.item():.4f}")
    model.eval().requires_grad_(False)
