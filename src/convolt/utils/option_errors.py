"""Error messages about an option that is both a keyword argument and a command-line flag."""

from convolt.errors import ConvoltError


def format_option(name: str) -> str:
    """Both spellings, such as `batch_size (--batch-size)`."""
    return f"{name} (--{name.replace('_', '-')})"


def check_option(name: str, value: object, is_valid: bool, expected: str) -> None:
    if not is_valid:
        raise ConvoltError(f"{format_option(name)} must be {expected}, not {value!r}.")
