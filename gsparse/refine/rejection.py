"""Why an answer does not replace the incumbent."""

from gsparse.core.errors import Error


class Rejection(Error):
    """Its text goes to the model as feedback."""
