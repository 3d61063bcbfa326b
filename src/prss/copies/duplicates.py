"""Groups near-identical training images, the usual cause of memorization."""

import torch

from ..runtime.progress import track
from .descriptors import Search

BLOCK = 512
NEIGHBOURS = 4
# A newcomer is checked against so many of a group's first members, and as many of its last.
MEMBERS = 16


def duplicate_groups(search: Search, threshold: float) -> list[int]:
    """For each image, the index of the first image of its group.

    An image joins a group only if it matches its members, and not just one of them, or a chain of
    near matches would join two unlike pictures.
    """
    keys, firsts = search.keys, list(range(len(search.keys)))
    members: dict[int, list[int]] = {}
    starts = range(0, len(keys), BLOCK)
    for start in track(starts, "Finding duplicates", len(starts)):
        rows = torch.arange(start, min(start + BLOCK, len(keys)))
        cosines = keys[rows] @ keys[: start + BLOCK].T
        cosines[:, start:].masked_fill_(rows[:, None] <= rows, -2)
        closest = cosines.topk(min(NEIGHBOURS, cosines.shape[1]))
        for row, values, earlier in zip(rows.tolist(), *(x.tolist() for x in closest), strict=True):
            near = [
                x
                for x, value in zip(earlier, values, strict=True)
                if value > search.least_duplicate_cosine
            ]
            for first in dict.fromkeys(firsts[each] for each in near):
                group = members.setdefault(first, [first])
                checked = group[:MEMBERS] + group[MEMBERS:][-MEMBERS:]
                if all(each > threshold for each in search.similarities(row, checked)):
                    firsts[row] = first
                    group.append(row)
                    break
    return firsts
