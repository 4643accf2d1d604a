"""Deals the fragments of all strips to warps. There are few strips, so this runs on the host."""

from typing import NamedTuple

import numpy as np

from gsparse.core.xp import counts_to_offsets, expand_offsets


class Deal(NamedTuple):
    strips: np.ndarray  # in the order in which they are stored
    offsets: np.ndarray  # where the fragments of each of those begin
    tasks: np.ndarray  # a `struct Task` for each warp
    piece_blocks: int  # the first blocks, which each have a piece of a strip that is split between blocks


def deal(lengths: np.ndarray, depth: int, warps: int) -> Deal:
    """Gives a warp about `depth` fragments: several short strips, or a share of a long one. It drops empty ones."""
    long = np.flatnonzero(lengths > depth)
    long = long[np.argsort(-lengths[long], kind="stable")]  # they start first, and the short ones fill the gaps
    strips = np.concatenate([long, np.flatnonzero((lengths > 0) & (lengths <= depth))])
    offsets = counts_to_offsets(lengths[strips])

    # One block adds all pieces of a strip, so more pieces than the square root of its length would gain nothing.
    pieces = np.minimum(-(-lengths[long] // (depth * warps)), np.ceil(np.sqrt(lengths[long])).astype(np.int64))
    first_warps = counts_to_offsets(pieces * warps)
    strip = expand_offsets(first_warps)
    member, team = np.arange(len(strip)) - first_warps[strip], pieces[strip] * warps
    first, last = (offsets[strip] + lengths[long][strip] * (member + end) // team for end in (0, 1))
    shared = np.stack([first, last, strip, member // warps | pieces[strip] << 16], axis=1)

    # Writing a strip's sums costs about as much as a fragment.
    short = np.arange(len(long), len(strips))
    starts = short[np.unique((offsets[short] + short) // (depth + 1), return_index=True)[1]]
    bounds = offsets[np.append(starts, len(strips))]
    alone = np.stack([bounds[:-1], bounds[1:], starts, np.zeros_like(starts)], axis=1)
    idle = np.zeros((-len(alone) % warps, 4), np.int64)
    return Deal(strips, offsets, np.concatenate([shared, alone, idle]).astype(np.uint32), int(pieces[pieces > 1].sum()))
