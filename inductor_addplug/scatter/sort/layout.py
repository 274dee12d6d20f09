"""An ordering is one tensor of integers. This says where its parts lie."""

from typing import Any

PIECE = 32  # A row of at least twice so many entries is a hub, and is cut into pieces this long.
HUB = 2 * PIECE
FAN_IN = 32  # So many partial sums of a hub make one of the next level.
PAUSE_NS = 200  # A program that waits for a phase of the sort looks again after so long.
LINE = 32  # Each part starts on a cache line.


def most_pieces(entries: Any) -> Any:
    return entries // PIECE


def offsets(segments: Any, entries: Any) -> dict[str, Any]:
    """Where each part starts, and the size of the whole as "end". Sizes may be symbolic.

    An *item* is what one lane of a sum takes: a segment, or a piece of a hub.
    """
    pieces = most_pieces(entries)
    parts = {
        "piece_count": 1,
        "entries": entries,  # the entry at each position
        "starts": segments,  # each segment's first position
        "counts": segments,
        "piece_ends": segments,  # the sort's running count of pieces, within a tile
        "firsts": segments + pieces,  # each item's first position
        "lengths": segments + pieces,
        "rows": segments + pieces,
        "hub_counts": pieces,  # for each piece, the entries of its hub
        "nths": pieces,
        "end": 0,
    }
    found, start = {}, 0
    for name, size in parts.items():
        found[name] = start
        start = start + (size + LINE - 1) // LINE * LINE
    return found
