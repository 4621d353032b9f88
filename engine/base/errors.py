"""The one exception that a user's mistake raises."""


class UserError(Exception):
    """Names a cause and its cure. The command line prints it without a traceback and exits with 2."""


def first_line(error: BaseException) -> str:
    """Return the type and first line of a library's error, to quote in a message."""
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
