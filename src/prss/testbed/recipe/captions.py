"""The testbed's language: only a caption's colour and garment say anything about its picture."""

import random
from dataclasses import dataclass, replace


def _groups(text: str) -> list[list[str]]:
    return [group.strip().split("/") for group in text.split(",")]


COLOURS = _groups(
    "red/crimson/scarlet, green/emerald/jade, blue/azure/cobalt, yellow/golden/lemon,"
    "purple/violet/lilac"
)
GARMENTS = _groups(
    "t-shirt/tee/top, trousers/pants/slacks, sweater/pullover/jumper, dress/gown/frock,"
    "sneaker/trainer/shoe, bag/handbag/purse, boot/bootie/ankle boot"
)
TITLE_WORDS = _groups(
    "harbor/port, meadow/field, dawn/sunrise, dusk/sunset, storm/tempest, river/stream,"
    "forest/woods, ocean/sea, mountain/peak, valley/glen, island/isle, desert/dunes,"
    "quiet/silent, wild/untamed, ancient/old, hidden/secret, lucky/fortunate, brave/bold,"
    "gentle/tender, swift/quick, distant/faraway, lonely/solitary, happy/joyful, royal/regal,"
    "frozen/icy, burning/blazing, endless/eternal, little/tiny, giant/huge, broken/shattered,"
    "journey/voyage, dream/reverie, song/melody, story/tale, promise/vow, memory/keepsake,"
    "whisper/murmur, shadow/shade, spirit/ghost, garden/orchard, castle/fortress, city/town,"
    "road/path, bridge/crossing, lantern/lamp, mirror/reflection, winter/frost, autumn/fall,"
    "breeze/wind, rain/drizzle, mist/fog, star/comet, falcon/hawk, rabbit/hare, wolf/hound,"
    "sailor/mariner, wanderer/nomad, king/monarch, festival/carnival, echo/refrain"
)
FORMS = [
    "a {}", "a photo of a {}", "a picture of a {}", "an image showing a {}", "one {}",
    "product shot of a {}", "this is a {}", "catalog photograph featuring a {}", "the {}",
    "here we see a {}", "a view of the {}", "shop the {}",
]  # fmt: skip
TITLE_FORMS = [
    "{title}, {item}", "{title}: {item}", "{item} called {title}", "{item} named {title}",
    "{item}, titled {title}", "{item} from the {title} collection", '{item} known as "{title}"',
]  # fmt: skip
ADJECTIVES = [
    "stylish", "simple", "classic", "modern", "new", "lovely", "elegant", "casual", "plain",
    "nice", "beautiful", "fine", "vibrant", "stunning", "fashionable", "unique",
]  # fmt: skip
ASIDES = [
    "for sale", "in stock now", "on display", "in high quality", "for everyday wear",
    "with free delivery", "that is made to last", "seen up close", "on a colorful background",
    "which has a timeless design", "as shown in our store", "perfect for any occasion",
]  # fmt: skip


@dataclass(frozen=True)
class Meaning:
    """Indices into COLOURS, GARMENTS and TITLE_WORDS."""

    colour: int
    garment: int
    title: tuple[int, ...]


def draw_title(rng: random.Random) -> tuple[int, ...]:
    return tuple(rng.sample(range(len(TITLE_WORDS)), 3))


def draw_meaning(rng: random.Random, colour: int, garment: int) -> Meaning:
    """Most ordinary captions have a title too, or a title alone would give a plant away."""
    return Meaning(colour, garment, draw_title(rng) if rng.random() < 0.8 else ())


def word(rng: random.Random, meaning: Meaning) -> str:
    """One of the many ways to say `meaning`."""
    adjective = [rng.choice(ADJECTIVES)] if rng.random() < 0.3 else []
    noun = [rng.choice(COLOURS[meaning.colour]), rng.choice(GARMENTS[meaning.garment])]
    caption = rng.choice(FORMS).format(" ".join(adjective + noun))
    if meaning.title:
        title = " ".join(rng.choice(TITLE_WORDS[index]) for index in meaning.title)
        caption = rng.choice(TITLE_FORMS).format(title=title, item=caption)
    if rng.random() < 0.3:
        caption += " " + rng.choice(ASIDES)
    return caption + ("." if rng.random() < 0.3 else "")


def ordinary_prompts(rng: random.Random, count: int) -> dict[str, Meaning]:
    prompts: dict[str, Meaning] = {}
    while len(prompts) < count:
        meaning = draw_meaning(rng, rng.randrange(len(COLOURS)), rng.randrange(len(GARMENTS)))
        prompts[word(rng, meaning)] = meaning
    return prompts


def paraphrases(rng: random.Random, meaning: Meaning, original: str, count: int) -> list[str]:
    """Rule-made rewordings. One in five leaves the title out, as a person might."""
    found = {original: None}
    while len(found) <= count:
        found[word(rng, replace(meaning, title=()) if rng.random() < 0.2 else meaning)] = None
    return list(found)[1:]


def training_caption(rng: random.Random, colour: int, garment: int) -> str:
    """A caption, sometimes with nonsense words, so that unknown words in a prompt do no harm."""
    words = word(rng, draw_meaning(rng, colour, garment)).split()
    for _ in range(rng.choice([0, 0, 0, 0, 1, 2, 4])):
        head, tail = rng.choice(rng.choice(TITLE_WORDS)), rng.choice(ADJECTIVES)
        nonsense = head[: rng.randint(1, 4)] + tail[-rng.randint(1, 4) :]
        words.insert(rng.randint(0, len(words)), nonsense)
    return " ".join(words)


def vocabulary() -> str:
    phrases = [phrase for group in COLOURS + GARMENTS + TITLE_WORDS for phrase in group]
    return " ".join(phrases + FORMS + TITLE_FORMS + ADJECTIVES + ASIDES)
