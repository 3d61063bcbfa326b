"""Scores prompts without making images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any

import torch

from ..core.equations import magnitude
from ..core.profile import rehearsal_steps
from ..hosts.diffusers.call import check_needs
from ..io.files import digest
from ..io.thresholds import Thresholds
from ..method.case import finite
from ..method.probe import Conditioning, Probe
from ..method.registry import signal_named
from ..running.randomness import seed_for
from ..running.runner import Runner
from .model import Model
from .survey import survey_signals


@dataclass
class Scanner:
    """Every prompt meets the same noises, so its score doesn't depend on its place in a file."""

    model: Model
    thresholds: Thresholds | None
    signal: str = "magnitude"
    noises: int = 1
    steps: int = 1
    seed: int = 0

    def __post_init__(self) -> None:
        self._signal = signal_named(self.signal)
        if self.thresholds:
            self.thresholds.for_signal(self.signal)
        self._seeds = [seed_for("scan", self.seed, noise) for noise in range(self.noises)]

    def settings(self) -> dict[str, Any]:
        """What decides the scores. Loads the model, and checks that the signal suits it."""
        check_needs(self.model.pipe, self._signal.needs, f"The signal {self.signal}")
        own = {name: getattr(self, name) for name in ("signal", "noises", "steps", "seed")}
        return own | {"model": self.model.identity(), "thresholds": digest(repr(self._limits))}

    @cached_property
    def _limits(self) -> Thresholds | None:
        return self.thresholds and self.thresholds.select(self.signal, self.model.conditions)

    @cached_property
    def _first_step(self) -> Runner:
        """A probe for each noise, which keeps the empty prompt's prediction for all prompts."""
        runner = Runner(self.model.call(["any prompt"] * self.noises, self._seeds))
        runner.conditions_only()
        return runner

    def _first_scores(self, probe: Probe, encoded: list[Conditioning]) -> list[list[float]]:
        probe.prefetch([probe.empty, *encoded])
        scores = torch.cat([self._signal.score(probe, each).reshape(1) for each in encoded])
        probe.predictions = {k: v for k, v in probe.predictions.items() if k[0] is probe.empty}
        return [[finite(score)] for score in scores.tolist()]

    def _run_scores(self, prompts: Sequence[str], seed: int) -> list[list[float]]:
        runner = Runner(self.model.call(prompts, [seed] * len(prompts), output_type="latent"))
        with runner.holding_pipeline():
            _, traces = survey_signals(runner, [self.signal], steps=self.steps)
        return [trace[self.signal][: self.steps] for trace in traces]

    @torch.no_grad()
    def score(self, prompts: Sequence[str]) -> list[dict[str, Any]]:
        """`score` is the signal's mean over noises and steps. `flagged` needs thresholds."""
        if self.steps == 1 and "mask" not in self._signal.needs:
            encoded = self._first_step.call.encode_each(prompts)
            by_noise = [self._first_scores(probe, encoded) for probe in self._first_step.probes]
        else:
            by_noise = [self._run_scores(prompts, seed) for seed in self._seeds]
        return [self._verdict(traces) for traces in zip(*by_noise, strict=True)]

    def _verdict(self, traces: Sequence[list[float]]) -> dict[str, Any]:
        line: dict[str, Any] = {"score": fmean(map(fmean, traces)), "flagged": None}
        if not (limits := self._limits):
            return line
        line["flagged"] = fmean(trace[0] for trace in traces) > limits.flag
        steps, profile = len(traces[0]), limits.profile
        guidance = self._first_step.call.guidance
        if steps > 1 and profile and guidance == (profile.guidance_scale, profile.guidance_rescale):
            timesteps = self._first_step.probes[0].timesteps()
            evidence = float(profile.evidence(timesteps[:steps], traces)[:, -1].mean())
            opening = steps <= rehearsal_steps(len(timesteps))
            line |= {"flagged": evidence > limits.evidence_limit(opening), "evidence": evidence}
        return line

    def explain(self, prompts: Sequence[str]) -> list[list[tuple[str, float]]]:
        """Each word's share of the gradient norm of first-step m (Wen et al., ICLR 2024)."""
        call = self._first_step.call
        encoded = call.encode_each(prompts)
        norms = torch.zeros(len(prompts), encoded[0].tokens.shape[1])
        for probe in self._first_step.probes:
            with torch.enable_grad():
                leaves = [replace(c, tokens=c.tokens.clone().requires_grad_()) for c in encoded]
                total = magnitude(
                    probe.denoise(leaves, None, None), probe.predict(probe.empty)
                ).sum()
                gradients = torch.autograd.grad(total, [leaf.tokens for leaf in leaves])
            norms += torch.cat(gradients).float().norm(dim=-1).cpu()
        explained = []
        for prompt, by_token in zip(prompts, norms, strict=True):
            words = [
                (word, float(by_token[tokens].sum())) for word, tokens in call.word_tokens(prompt)
            ]
            whole = finite(sum(weight for _, weight in words)) or 1.0
            explained.append([(word, round(weight / whole, 4)) for word, weight in words])
        return explained
