"""The error that users see."""


class DiscoError(ValueError):
    """A problem that the user can fix. The command line prints its message without a traceback."""
