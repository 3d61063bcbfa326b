"""Groups near-identical training images, the usual cause of memorization."""

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from ..io.progress import track

BLOCK = 512


def duplicate_groups(embeddings: Tensor, threshold: float) -> list[int]:
    """For each image, the index of the first image of its group.

    Each image is linked to its nearest and its earliest match. That joins a group of any size with
    two links an image, where linking every pair would take memory by the square.
    """
    count = len(embeddings)
    itself = torch.arange(count)
    nearest, earliest = itself.clone(), itself.clone()
    starts = range(0, count, BLOCK)
    for start in track(starts, "Finding duplicates", len(starts)):
        rows = itself[start : start + BLOCK]
        cosines = embeddings[rows] @ embeddings[: start + BLOCK].T
        cosines[:, start:].masked_fill_(rows[:, None] <= rows, -1)
        best, columns = cosines.max(1)
        matched = best > threshold
        nearest[rows[matched]] = columns[matched]
        earliest[rows[matched]] = (cosines[matched] > threshold).byte().argmax(1)
    ends = itself.repeat(2).numpy(), torch.cat([nearest, earliest]).numpy()
    _, labels = connected_components(coo_array((np.ones(2 * count), ends), (count, count)), False)
    firsts: list[int] = np.unique(labels, return_index=True)[1][labels].tolist()
    return firsts
