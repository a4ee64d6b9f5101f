"""J++'s clusters: at each site, k-means over the leading principal components of unit-length residuals."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from lensport_exporter.model.structure import ModelStructure

CLUSTERS, _COMPONENTS, _MOST_ROUNDS = 8, 64, 100


@torch.no_grad()
def find_clusters(
    structure: ModelStructure, prompts: list[list[int]], blocks: Sequence[int], skip: int, seed: int
) -> Tensor:
    """`[blocks, clusters, width + 1]`. The nearest centre to a unit residual u has the largest `row . [u, 1]`."""
    units: list[list[Tensor]] = [[] for _ in blocks]
    for ids in prompts:
        residuals = structure.residuals(torch.tensor([ids[:-1]], device=structure.model.device))
        for found, block in zip(units, blocks, strict=True):
            found.append(normalize(residuals[block][0, skip:].float(), dim=-1).half().cpu())
    generator = torch.Generator().manual_seed(seed)
    rows = [_cluster(torch.cat(found).float(), generator) for found in units]
    return torch.stack(rows) if rows else torch.zeros(0, CLUSTERS, structure.width + 1)


def memberships(clusters: Tensor, residuals: Sequence[Tensor]) -> Tensor:
    """`[blocks, clusters, positions]`: 1 where a position's residual, of `[positions, width]`, is in a cluster."""
    units = normalize(torch.stack([each.float().cpu() for each in residuals]), dim=-1)
    scores = units @ clusters[..., :-1].mT + clusters[:, None, :, -1]
    return one_hot(scores.argmax(-1), CLUSTERS).mT.float()


def _cluster(units: Tensor, generator: torch.Generator) -> Tensor:
    """With components P and mean m, `|P (u - m) - c|^2` is least where `(P^T c) . (u - m) - |c|^2 / 2` is largest."""
    mean = units.mean(0)
    centered = units - mean
    components = torch.linalg.eigh((centered.T @ centered).double()).eigenvectors[:, -_COMPONENTS:].T.float()
    centres = _k_means(centered @ components.T, generator)
    directions = centres @ components
    offsets = -(directions @ mean) - centres.square().sum(1) / 2
    return torch.cat([directions, offsets[:, None]], 1)


def _k_means(points: Tensor, generator: torch.Generator) -> Tensor:
    """Lloyd's rounds from a k-means++ start."""
    centres = points[torch.randint(len(points), (1,), generator=generator)]
    while len(centres) < CLUSTERS:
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
