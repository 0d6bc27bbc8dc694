"""The exception for errors that the user can correct."""


class ConvoltError(Exception):
    """Invalid user input. The message states what was received and how to correct it."""
