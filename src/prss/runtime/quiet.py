"""Keeps other libraries' chatter out of a command's output."""

import logging
import re


def _matters(record: logging.LogRecord) -> bool:
    """That a model's file lacked weights, which are then random."""
    return bool(re.search("newly initialized", record.getMessage()))


def quiet_libraries() -> None:
    """Their loading bars and advice would bury our own messages."""
    import diffusers
    import huggingface_hub.utils.logging
    import transformers

    huggingface_hub.utils.logging.set_verbosity_error()
    for library in (diffusers, transformers):
        library.utils.logging.set_verbosity_warning()
        library.utils.logging.disable_progress_bar()
        own, *_ = logging.getLogger(library.__name__).handlers
        own.addFilter(_matters)
    # That also hid download bars, which a user waiting for gigabytes does want.
    huggingface_hub.utils.enable_progress_bars()
