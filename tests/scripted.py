"""A host with no model: each text's magnitudes are written down, so every choice is known."""

from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch

from prss.core.attempt import Attempt, History
from prss.core.conditions import Conditions
from prss.core.frame import Frame, Guidance
from prss.core.host import Output, Request
from prss.core.loop import MAX_ATTEMPTS, treat
from prss.core.plan import Conditioning
from prss.core.reports import Step
from prss.core.rewording import paraphrases_of
from prss.detectors.references import NearestReference
from prss.methods import METHODS, SIGNALS

STEPS = 10
TIMESTEPS = [1000.0 - 100 * step for step in range(STEPS)]


@dataclass(frozen=True)
class Text:
    """`cosine` is its guidance's with the prompt's. `gain` is how fast its embedding lowers m."""

    magnitudes: list[float]
    cosine: float = 1.0
    gain: float = 0.0

    def encoded(self):
        # The first token is frozen in prompt engineering, and the second is its dial.
        tokens = torch.tensor([[[*self.magnitudes, self.cosine], [0.0] * (STEPS + 1)]])
        extras = {"script": tokens[0, 0].clone(), "gain": torch.tensor(self.gain)}
        return Conditioning(tokens, extras=extras)


def _prediction(prompt, index):
    if prompt == "":
        return torch.zeros(1, 2)
    *magnitudes, cosine = prompt.extras["script"]
    length = magnitudes[index] * torch.exp(prompt.extras["gain"] * prompt.tokens[0, 1, 0] * 1.6)
    return length * torch.stack([cosine, (1 - cosine**2).sqrt()])[None]


class Scripted:
    """`steps` has the length of each run, in the order that they began, and `runs` its images."""

    def __init__(self, prompts, guidance=Guidance(7.5), guided=True, has_negative=False):  # noqa: B008
        self.steps, self.runs, self.texts = [], [], {}
        first = [self._frame(x.encoded(), None, [], guidance, n) for n, x in enumerate(prompts)]
        texts = [{"prompt": f"prompt{number}"} for number in range(len(prompts))]
        size = Conditions("scripted", (), "text-to-image", 8, 8, TIMESTEPS[0], STEPS)
        self.request = Request({}, texts, first, size, guidance, guided, has_negative)

    def _frame(self, prompt, used, before, guidance, image):
        def denoise(prompts, latent, timestep):
            return torch.cat([_prediction(each, len(before)) for each in prompts])

        step, latent = Step(TIMESTEPS[len(before)], None), torch.tensor([[1.0, image - 0.5]])
        encode = lambda text: self.texts[text].encoded()  # noqa: E731
        return Frame(
            TIMESTEPS, before, step, latent, prompt, used or prompt, denoise, encode, guidance
        )

    def run(self, request, plans, on_frame):
        traces, number = {image: [] for image in plans}, len(self.steps)
        self.steps.append(0)
        self.runs.append(sorted(plans))
        while traces and self.steps[number] < STEPS:
            self.steps[number] += 1
            frames = {}
            for image, trace in traces.items():
                plan, prompt = plans[image], request.first[image].prompt
                frames[image] = frame = self._frame(
                    prompt, plan.conditioning, trace, request.guidance, image
                )
                if plan.rule:
                    weight = plan.rule(frame.step.timestep, [x.magnitude for x in frame.measure()])
                    frame.step = replace(frame.step, weight=weight or 0, guided=weight is not None)
            traces = {image: frames[image].trace for image in on_frame(frames)}
        return {
            image: Output(trace, plans[image], latent=torch.ones(1, 1, 2, 2))
            for image, trace in traces.items()
        }

    def rehearsal(self, request, guidance):
        return replace(request, guidance=guidance, has_negative=False)

    def pictures(self, request, outputs):
        """The plan that made it stands for the picture."""
        return [output.image for output in outputs]

    def latents_of(self, request, paths, like):
        return None

    def encode(self, request, texts):
        return self.texts[texts["prompt"]].encoded()

    def idle(self, request):
        return nullcontext()


def treated(host, method, thresholds, paraphrases, attempts=MAX_ATTEMPTS, references=None):
    """The reports. `method` is a `Method` or its name."""
    host.texts, method = paraphrases, METHODS[method] if isinstance(method, str) else method
    if references:
        judge = method.by_references or NearestReference()
        method = replace(method, detectors=[*method.detectors, judge])
    judges = thresholds, SIGNALS["magnitude"], references
    starts = [
        (Attempt(host, host.request, image, *judges), History(attempts, own))
        for image, own in enumerate(paraphrases_of(host, host.request, lambda _: paraphrases))
    ]
    cases = treat(method, starts)
    return [case.report("scripted") for case in cases]
