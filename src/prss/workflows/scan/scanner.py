"""Scores prompts without making images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any

import torch

from ...core.equations import finite, magnitude
from ...core.frame import Frame
from ...core.host import Request
from ...core.plan import Conditioning
from ...core.randomness import seed_for
from ...detectors.evidence import REHEARSAL, WHOLE_RUN, profile_of
from ...detectors.profile import rehearsal_steps
from ...guard import check_fit
from ...hosts.diffusers import tokens
from ...methods import signal_named
from ...remedies.descent import gradients_of
from ...store.files import digest
from ...store.thresholds import Thresholds
from ...treatment import warn_of_dtype
from ..model import Model
from ..survey import survey

Words = list[tuple[str, float]]

# A gradient keeps every layer's activations, where an image has one layer's at a time.
GRADIENT_WEIGHT = 4


@dataclass
class Scanner:
    """Every prompt meets the same noises, so its score doesn't depend on its place in a file."""

    model: Model
    thresholds: Thresholds | None
    signal: str = "magnitude"
    noises: int = 1
    steps: int = 1

    def __post_init__(self) -> None:
        self._signal, self.seed = signal_named(self.signal), self.model.seed
        self._seeds = [seed_for("scan", self.seed, noise) for noise in range(self.noises)]
        check_fit(self.model.host, "none", self.signal)
        self._limits = self.thresholds and self.thresholds.select(
            self.signal, self.model.conditions
        )
        warn_of_dtype(self._limits, self.model.conditions)

    def settings(self) -> dict[str, Any]:
        """What decides the scores."""
        own = {name: getattr(self, name) for name in ("signal", "noises", "steps", "seed")}
        model = {"model": self.model.identity(), **self.model.details()}
        return own | model | {"thresholds": digest(repr(self._limits))}

    @cached_property
    def _request(self) -> Request:
        """A first frame for each noise, which keeps the empty prompt's rows for all prompts."""
        with self.model.host.holding():
            return self.model.host.request(self.model.call(["any"] * self.noises, self._seeds))

    def _encode(self, prompts: Sequence[str]) -> list[Conditioning]:
        return self.model.host.encode_each(self._request, [{"prompt": each} for each in prompts])

    def _first_scores(self, first: Frame, encoded: list[Conditioning]) -> list[float]:
        first.prefetch([""])
        first.prefetch(encoded)
        scores = torch.cat([self._signal.score(first, each).reshape(1) for each in encoded])
        first.predictions = {k: v for k, v in first.predictions.items() if k[0] == ""}
        first.asked.clear()
        return [finite(score) for score in scores.tolist()]

    def _run_scores(self, prompts: Sequence[str], seed: int) -> list[list[float]]:
        host, masked = self.model.host, self._signal.masked
        arguments = self.model.call(prompts, [seed] * len(prompts), output_type="latent")
        request = host.request(arguments, masked)
        runs = survey(host, request, [self.signal], None if masked else self.steps)
        return [run.signals[self.signal][: self.steps] for run in runs]

    def score(self, prompts: Sequence[str]) -> list[dict[str, Any]]:
        """`score` is the signal's mean over noises and steps. `flagged` needs thresholds."""
        return self.model.in_slices(prompts, self._score)

    def _score(self, prompts: Sequence[str]) -> list[dict[str, Any]]:
        with self.model.host.holding():
            if self.steps == 1 and not self._signal.masked:
                encoded = self._encode(prompts)
                firsts = (self._first_scores(first, encoded) for first in self._request.first)
                by_noise = [[[score] for score in scores] for scores in firsts]
            else:
                by_noise = [self._run_scores(prompts, seed) for seed in self._seeds]
        return [self._verdict(traces) for traces in zip(*by_noise, strict=True)]

    def _verdict(self, traces: Sequence[list[float]]) -> dict[str, Any]:
        line: dict[str, Any] = {"score": fmean(map(fmean, traces)), "flagged": None}
        if not (limits := self._limits):
            return line
        line["flagged"] = fmean(trace[0] for trace in traces) > limits.flag
        steps, profile, request = len(traces[0]), profile_of(limits), self._request
        if steps > 1 and profile and not request.has_negative:
            if list(request.guidance) != limits.detectors[WHOLE_RUN].settings["guidance"]:
                return line
            timesteps = request.first[0].timesteps
            evidence = float(profile.evidence(timesteps[:steps], traces)[:, -1].mean())
            opening = steps <= rehearsal_steps(len(timesteps))
            line |= {
                "flagged": evidence > limits.limit(REHEARSAL if opening else WHOLE_RUN),
                "evidence": evidence,
            }
        return line

    def explain(self, prompts: Sequence[str]) -> list[Words]:
        """Each word's share in the first-step m."""
        return self.model.in_slices(prompts, self._explain, GRADIENT_WEIGHT)

    def _explain(self, prompts: Sequence[str]) -> list[Words]:
        with self.model.host.holding():
            by_token = self.model.host.tokens_follow_words
            weighted = self._gradients(prompts) if by_token else map(self._omissions, prompts)
            explained = []
            for words in weighted:
                whole = finite(sum(weight for _, weight in words)) or 1.0
                explained.append([(word, round(weight / whole, 4)) for word, weight in words])
        return explained

    def _gradients(self, prompts: Sequence[str]) -> list[Words]:
        """The norm of m's gradient at each word's tokens (Wen et al., ICLR 2024)."""
        encoded = self._encode(prompts)
        norms = torch.zeros(len(prompts), encoded[0].tokens.shape[1])
        for first in self._request.first:
            with torch.inference_mode(False), torch.enable_grad():
                leaves = [replace(c, tokens=c.tokens.clone().requires_grad_()) for c in encoded]
                total = magnitude(first.denoise(leaves, None, None), first.predict("")).sum()
                gradients = gradients_of(total, [leaf.tokens for leaf in leaves])
            norms += torch.cat(gradients).float().norm(dim=-1).cpu()
        return [
            [
                (word, float(own[at].sum()))
                for word, at in tokens.clip_words(self.model.pipe, prompt)
            ]
            for prompt, own in zip(prompts, norms, strict=True)
        ]

    def _omissions(self, prompt: str) -> Words:
        """How far the prediction moves without each word, where templates hide the tokens."""
        words = prompt.split()
        shortened = (" ".join(words[:at] + words[at + 1 :]) for at in range(len(words)))
        whole, moved = self._encode([prompt]), []
        rows = [first.denoise(whole, None, None) for first in self._request.first]
        for text in shortened:
            encoded = self._encode([text])
            others = [first.denoise(encoded, None, None) for first in self._request.first]
            moved.append(magnitude(torch.cat(rows), torch.cat(others)).sum().item())
        return list(zip(words, moved, strict=True))
