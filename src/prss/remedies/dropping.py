"""Leave out the words that only serve as a key to the memorized picture.

Omission and gradients blame the subject's own words most, since those are part of the key too.
What tells them apart is that the model draws something for them when they stand alone.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from math import inf

from ..core.attempt import Attempt, History
from ..core.plan import Plan
from ..core.words import without, words_of
from .search import reworded
from .watch import first_step_at, has_profile, worth_a_run

DROP_WORDS = "drop-words"
# Words ask for nothing if, alone, they pull less than this share of what an ordinary prompt does.
QUIET = 0.19
# A model may pull for every word. Then this share of the parts that were tested counts as quiet.
WEAKEST = 0.25
# The first try keeps phrases of so many words whole.
PHRASE = 4
# The most model evaluations to spend on a prompt's parts.
MAX_TESTS = 16
# In deviations above an ordinary first step.
SCREEN = 2.3


def _halves(span: range) -> tuple[range, range]:
    return span[: len(span) // 2], span[len(span) // 2 :]


def quiet_words(count: int, is_quiet: Callable[[range], bool]) -> Iterator[set[int]]:
    """The places of the quiet words, by halving: first to within a short phrase, then exactly."""
    loud, quiet, tested = [range(count)], set[int](), dict[range, bool]()

    def passes(span: range) -> bool:
        if span not in tested and len(tested) < MAX_TESTS:
            tested[span] = is_quiet(span)
        return tested.get(span, False)

    def halve_to(longest: int) -> None:
        while len(tested) < MAX_TESTS and len(span := max(loud, key=len)) > longest:
            # Where one half is quiet, the other is taken for loud, and needs no test.
            mute = next(filter(passes, _halves(span)), None)
            quiet.update(mute or ())
            loud[:] = [x for x in (*loud, *_halves(span)) if x not in (span, mute)]

    halve_to(PHRASE)
    yield set(quiet)
    halve_to(1)
    # That guess is wrong for a key, whose words are loud only together.
    yield quiet.union(*filter(passes, loud))


def dropped_words(attempt: Attempt, history: History) -> Iterator[Plan]:
    """The prompt less ever more of its quiet words."""
    if len(words := words_of(prompt := attempt.prompt or "")) < 2:
        return

    pulls: dict[range, float] = {}

    def pull(span: range) -> float:
        if span not in pulls:
            pulls[span] = attempt.score(attempt.first.encode(" ".join(words[at] for at in span)))
        return pulls[span]

    def searches(bar: float) -> Iterator[set[int]]:
        yield from quiet_words(len(words), lambda span: pull(span) < bar)
        if pulls and min(pulls.values()) >= bar:
            weakest = sorted(pulls, key=pull)[: int(WEAKEST * len(pulls))]
            yield {at for span in weakest for at in span}

    if has_profile(attempt):
        ordinary, screen = first_step_at(attempt, 0), worth_a_run(attempt, SCREEN)
    else:
        # A memorized prompt pulls about twice as hard as an ordinary one, or more.
        louder = max(map(pull, _halves(range(len(words)))))
        ordinary, screen = min(attempt.score() / 2, louder), inf
    last = " ".join(words)
    for quiet in searches(QUIET * ordinary):
        if (text := without(prompt, quiet, history.keep)) in ("", last):
            continue
        # A second prompt may hold the key too.
        last, gone = text, {*words} - {*words_of(text)}
        texts = {
            name: text if own == prompt else _less(own, gone, history.keep)
            for name, own in attempt.request.texts[attempt.image].items()
        }
        if attempt.score(conditioning := attempt.host.encode(attempt.request, texts)) <= screen:
            yield reworded(DROP_WORDS, text, conditioning, None)


def _less(text: str, gone: Collection[str], keep: Sequence[str]) -> str:
    return without(text, [at for at, word in enumerate(words_of(text)) if word in gone], keep)
