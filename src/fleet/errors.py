"""Exception and warning types."""

LOGIN_HINT = "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS."


class FleetError(Exception):
    """Bad input or an unreachable source. The message names the cause and, where there is one, the fix."""

    def _render_traceback_(self) -> list[str]:
        """Return the lines that IPython displays in place of a traceback."""
        return [str(self)]


class UnreadableFileError(FleetError):
    """A file cannot be parsed. Callers prefix the message with the file name."""


class UnknownWarning(UserWarning):
    """A frame is empty or partial because evidence is missing, not because there is nothing to count."""
