"""The errors that reach users as a message, with no traceback."""


class UsageError(ValueError):
    """A mistake in a name, an option or a file. The message names the cause and the remedy."""


class Unavailable(Exception):
    """Outside data is absent and could not be downloaded. The message says where to put it."""
