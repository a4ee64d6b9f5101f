"""Cluster the residuals for J++, which fits a Jacobian for each cluster.

At each site the residuals are scaled to unit length, reduced to their leading principal components, and clustered by
k-means.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from lensport_exporter.model.structure import ModelStructure

# There are 8 clusters in a space of 64 components. K-means usually settles long before 100 rounds.
CLUSTERS = 8
_COMPONENTS = 64
_MOST_ROUNDS = 100


@torch.no_grad()
def find_clusters(
    structure: ModelStructure, prompts: list[list[int]], blocks: Sequence[int], skip: int, seed: int
) -> Tensor:
    """Cluster the prompts' residuals at each block, and return the clusters as `[blocks, clusters, width + 1]`.

    Each cluster is one row, such that a unit residual u belongs to the cluster with the largest `row . [u, 1]`.
    """
    units: list[list[Tensor]] = [[] for _ in blocks]
    for ids in prompts:
        residuals = structure.residuals(torch.tensor([ids[:-1]], device=structure.model.device))
        for found, block in zip(units, blocks, strict=True):
            found.append(normalize(residuals[block][0, skip:].float(), dim=-1).half().cpu())
    generator = torch.Generator().manual_seed(seed)
    rows = [_cluster(torch.cat(found).float(), generator) for found in units]
    return torch.stack(rows) if rows else torch.zeros(0, CLUSTERS, structure.width + 1)


def memberships(clusters: Tensor, residuals: Sequence[Tensor]) -> Tensor:
    """Assign each block's residuals `[positions, width]` to clusters, as a one-hot `[blocks, clusters, positions]`."""
    units = normalize(torch.stack([each.float().cpu() for each in residuals]), dim=-1)
    scores = units @ clusters[..., :-1].mT + clusters[:, None, :, -1]
    return one_hot(scores.argmax(-1), CLUSTERS).mT.float()


def _cluster(units: Tensor, generator: torch.Generator) -> Tensor:
    """Cluster unit vectors, and turn each centre into an affine score over the whole width.

    With components P, mean m and centre c, the distance `|P (u - m) - c|^2` is least where the score
    `(P^T c) . (u - m) - |c|^2 / 2` is largest.
    """
    mean = units.mean(0)
    centered = units - mean
    components = torch.linalg.eigh((centered.T @ centered).double()).eigenvectors[:, -_COMPONENTS:].T.float()
    centres = _k_means(centered @ components.T, generator)
    directions = centres @ components
    offsets = -(directions @ mean) - centres.square().sum(1) / 2
    return torch.cat([directions, offsets[:, None]], 1)


def _k_means(points: Tensor, generator: torch.Generator) -> Tensor:
    """Return the centres that Lloyd's algorithm finds from a k-means++ start."""
    centres = points[torch.randint(len(points), (1,), generator=generator)]
    while len(centres) < CLUSTERS:
        # The tiny term keeps the odds valid when every point is already a centre.
        odds = torch.cdist(points, centres).amin(1).square() + 1e-20
        centres = torch.cat([centres, points[torch.multinomial(odds, 1, generator=generator)]])
    for _ in range(_MOST_ROUNDS):
        members = one_hot(torch.cdist(points, centres).argmin(1), CLUSTERS).T.float()
        sizes = members.sum(1, keepdim=True)
        moved = torch.where(sizes > 0, members @ points / sizes, centres)
        if torch.equal(moved, centres):
            break
        centres = moved
    return centres
