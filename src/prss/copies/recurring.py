"""Finds the pictures that many generated images share, where no training set is at hand."""

import torch

from ..runtime.progress import batched, track
from .descriptors import Search

NEIGHBOURS = 8
# Candidates are checked so many at a time, the likeliest first, until a batch has no match.
BATCH = 32


def recurring_groups(search: Search, threshold: float, fewest: int) -> list[dict[int, float]]:
    """Each group's rows, with their match to its first. The largest comes first.

    Every member matches that first image itself, so no chain of near matches forms a group.
    """
    keys = search.keys
    free = torch.ones(len(keys), dtype=torch.bool)

    def likeliest(row: int) -> list[int]:
        order = (keys @ keys[row]).argsort(descending=True, stable=True)
        return order[free[order] & (order != row)].tolist()

    def matches(row: int, others: list[int]) -> dict[int, float]:
        pairs = zip(others, search.similarities(row, others), strict=True)
        return {other: similarity for other, similarity in pairs if similarity > threshold}

    rows = track(range(len(keys)), "Comparing the images", len(keys))
    support = [sum(matches(row, likeliest(row)[:NEIGHBOURS]).values()) for row in rows]
    groups = []
    for row in sorted(range(len(keys)), key=lambda each: -support[each]):
        if not (support[row] and free[row]):
            continue
        group = {row: 1.0}
        for others in batched(likeliest(row), BATCH):
            if not (found := matches(row, others)):
                break
            group |= found
        if len(group) >= fewest:
            groups.append(group)
            free[list(group)] = False
    return sorted(groups, key=len, reverse=True)
