"""Keeps other libraries' chatter out of a command's output."""


def quiet_libraries() -> None:
    """Their loading bars and advice would bury our own messages."""
    import diffusers
    import huggingface_hub.utils.logging
    import transformers

    huggingface_hub.utils.logging.set_verbosity_error()
    transformers.utils.logging.set_verbosity_error()
    diffusers.utils.logging.set_verbosity(diffusers.utils.logging.CRITICAL)
    diffusers.utils.logging.disable_progress_bar()
    # This also hides download bars, which a user waiting for gigabytes does want.
    transformers.utils.logging.disable_progress_bar()
    huggingface_hub.utils.enable_progress_bars()
