"""The one exception that a user's mistake raises."""


class UserError(Exception):
    """Names a cause and its cure. The command line prints it without a traceback and exits with 2."""
