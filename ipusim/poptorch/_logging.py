"""PopTorch's logger, for scripts' own messages. We write nothing to it."""

import logging

logger = logging.getLogger("poptorch")

_LEVELS = {"TRACE": 5, "DEBUG": 10, "INFO": 20, "WARN": 30, "ERR": 40, "OFF": logging.CRITICAL + 1}


def setLogLevel(level: str | int) -> None:
    """By name, or by its place in the list of names."""
    names = dict(enumerate(_LEVELS)) | {name: name for name in _LEVELS}
    if level not in names:
        raise ValueError(f"the log level is one of {', '.join(_LEVELS)}, not {level!r}")
    logger.setLevel(_LEVELS[names[level]])


def setPopartLogLevel(level: str) -> None:
    if level not in _LEVELS:
        raise ValueError(f"the log level is one of {', '.join(_LEVELS)}, not {level!r}")
    logging.getLogger("popart").setLevel(_LEVELS[level])
