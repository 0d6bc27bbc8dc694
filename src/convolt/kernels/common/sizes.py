"""Integer arithmetic for tile counts, padding and strides."""

from convolt.codegen.ir.values import Value

CACHE_LINE_BYTES = 64
CACHE_LINE_FLOATS = CACHE_LINE_BYTES // 4


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def compute_group_size(count: int, max_size: int) -> int:
    """The size that divides `count` items evenly into the fewest groups of at most `max_size`."""
    return ceil_div(count, ceil_div(count, max_size))


def compute_padded_stride[Size: (int, Value)](float_count: Size) -> Size:
    """Pads a row to an odd number of cache lines: a power of two maps all rows to one cache set."""
    return ((float_count + (CACHE_LINE_FLOATS - 1)) // CACHE_LINE_FLOATS | 1) * CACHE_LINE_FLOATS
