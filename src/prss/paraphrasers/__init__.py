"""Sources of paraphrases. Any callable from a prompt to an iterable of strings is one."""
