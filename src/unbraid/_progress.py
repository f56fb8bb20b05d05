"""Progress messages. The library never prints: the command line attaches a handler to this logger."""

import logging

logger = logging.getLogger("unbraid")


def log_progress(message: str) -> None:
    """Log the current task, such as "searching for sources"."""
    logger.info(message)
