from ..options import DescriptorOptions, GuardOptions, ModelOptions, ParaphraseOptions, ServeOptions
from .models import values_of
from .output import say


def serve(
    serving: ServeOptions,
    options: ModelOptions,
    guarding: GuardOptions,
    paraphrase_options: ParaphraseOptions,
    descriptor_options: DescriptorOptions,
) -> None:
    """Serve guarded images at an OpenAI-compatible endpoint, with a page to try it."""
    from ..serving import server

    server.serve(values_of(options), guarding, paraphrase_options, descriptor_options, serving, say)
