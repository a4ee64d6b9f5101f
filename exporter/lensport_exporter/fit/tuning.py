"""The last step of J++ (Ayonrinde and Lindsey): mix each site's cluster Jacobians into one J.

Each cluster of residuals has its own mean Jacobian, which the paper calls an expert. J is a weighted sum of those. The
weights are tuned so that the lens ranks the known intermediate words of some evaluation items among its top tokens.

The final norm's scale does not change a ranking, and without it the logits are linear in J. So each cluster's logits
are computed once, and trying a set of weights costs only a weighted sum of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from lensport.datasets.items import EvaluationSet, Question, Unscored, key_of, question_of
from lensport.errors import LensportError
from lensport.progress import progress_bar
from lensport.text.chat import Chat
from lensport_exporter.fit.checkpoint import Checkpoint
from lensport_exporter.fit.clusters import CLUSTERS
from lensport_exporter.lenses.transports import Floats
from lensport_exporter.model.loaded import LoadedModel
from lensport_schemas.manifest import site_id
from lensport_schemas.reports import Tuning

# A cluster with fewer positions than this is too noisy to have its own Jacobian.
_FEWEST_POSITIONS = 50
# One in this many evaluation items is used for tuning, which leaves the rest for an honest evaluation.
_ITEMS_PER_TUNED = 5
# A word is a hit if it is among this many top tokens.
_TOP = 10
# These are for Adam.
_STEPS = 200
_LEARNING_RATE = 0.05
# The soft hit rate is a sigmoid of the margin, in units of this share of the logits' standard deviation.
_SOFTNESS = 0.1
# The soft rate is weighted so little that it only breaks ties between true rates.
_TIE_BREAK = 1e-4
# The unembedding is widened to float32 this many rows at a time.
_ROWS_AT_ONCE = 8192
# A mix is never chosen if its clusters cancel to under this share of their size. See `_remainders`.
_SMALLEST_REMAINDER = 0.05


@dataclass(frozen=True, slots=True)
class Labels:
    """The words that the lens should find, with a row for each intermediate word of each item."""

    items: Tensor  # [rows]
    spellings: Tensor  # [rows, 2]: places among the word tokens
    shares: Tensor  # [rows]: an item's add up to 1 over the number of items


def tuning_questions(loaded: LoadedModel, sets: Sequence[EvaluationSet]) -> list[Question]:
    """Choose a fifth of each set's usable items by their hash, so that their order does not change the choice."""
    prompter = loaded.text.prompter
    chosen = []

    def ids_of(prompt: str | list[dict[str, object]]) -> list[int]:
        return prompter.prompt_ids(prompt) if isinstance(prompt, str) else prompter.chat_ids(Chat(prompt))

    def word_id(text: str) -> int | None:
        found = prompter.vocabulary.id_of(text.encode(errors="surrogatepass"))
        return found if found is not None and prompter.vocabulary.words[found] else None

    for evaluation in sets:
        usable = []
        for entry in sorted(evaluation.items, key=key_of):
            try:
                usable.append(question_of(entry, ids_of, word_id, loaded.structure.context))
            except Unscored:
                continue
        if not usable:
            raise LensportError(f"--tune-on {evaluation.name}: no item has a prompt and a one-token word to find")
        chosen += usable[: max(1, round(len(usable) / _ITEMS_PER_TUNED))]
    return chosen


def mix_clusters(
    checkpoint: Checkpoint, loaded: LoadedModel, questions: list[Question]
) -> tuple[list[Floats], list[Tuning]]:
    """Return J for each site but the target, and a report on its weights. With no questions, the weights are equal."""
    structure = loaded.structure
    blocks = checkpoint.progress.identity.sites[:-1]
    head = structure.head
    words = torch.from_numpy(np.flatnonzero(loaded.text.prompter.vocabulary.words))
    residuals = [_last_residuals(loaded, question, blocks) for question in questions]
    matrices = []
    reports = []
    with progress_bar("Weighing the clusters", len(blocks)) as show:
        for site, block in enumerate(blocks):
            jacobians = torch.from_numpy(cluster_jacobians(checkpoint, site))
            weights = normalize(torch.ones(CLUSTERS), dim=0)
            hit_rate = None
            if questions:
                carried = torch.einsum("eoi,ni->neo", jacobians, torch.stack([each[site] for each in residuals]))
                carried = carried - carried.mean(-1, keepdim=True) if head.norm.centered else carried
                scaled = carried.to(head.weight.device) * head.norm.gain.to(head.weight.device)
                logits = torch.cat([scaled @ head.weight[ids].float().T for ids in words.split(_ROWS_AT_ONCE)], -1)
                weights, hit_rate = _best_weights(logits, _labels(questions, words, logits.device))
            matrices.append(torch.einsum("e,eoi->oi", weights, jacobians).numpy())
            reports.append(Tuning(site_id(block), checkpoint.cluster_sizes[site].tolist(), weights.tolist(), hit_rate))
            show(site + 1)
    return matrices, reports


def cluster_jacobians(checkpoint: Checkpoint, site: int) -> Floats:
    """Return each cluster's mean Jacobian, `[clusters, out, in]`. A small cluster gets the mean of all positions."""
    sums = checkpoint.cluster_sums[:, site]
    sizes = checkpoint.cluster_sizes[site, :, None, None]
    means = np.where(sizes >= _FEWEST_POSITIONS, sums / np.maximum(sizes, 1), sums.sum(0) / sizes.sum())
    return means.astype(np.float32)


@torch.no_grad()
def _last_residuals(loaded: LoadedModel, question: Question, blocks: list[int]) -> list[Tensor]:
    found = loaded.structure.residuals(torch.tensor([question.token_ids], device=loaded.structure.model.device))
    return [found[block][0, -1].float().cpu() for block in blocks]


def _labels(questions: list[Question], words: Tensor, device: torch.device) -> Labels:
    rows = [(item, ids) for item, question in enumerate(questions) for ids in question.spellings.values()]
    return Labels(
        items=torch.tensor([item for item, _ in rows], device=device),
        spellings=torch.searchsorted(words, torch.tensor([[ids[0], ids[-1]] for _, ids in rows])).to(device),
        shares=torch.tensor([1 / len(questions[item].spellings) / len(questions) for item, _ in rows], device=device),
    )


def _best_weights(logits: Tensor, labels: Labels) -> tuple[Tensor, float]:
    """Find the unit weights `[clusters]` with the best hit rate, from `logits` of `[items, clusters, words]`.

    The hit rate has no gradient, so Adam climbs a smooth version of it. Returns the weights that had the best true rate
    at any step, and that rate.
    """
    centered = logits - logits.mean(-1, keepdim=True)
    covariances = centered @ centered.mT / logits.shape[-1]
    mean_covariance = covariances.mean(0)

    def rates(weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the soft and the true hit rate of each row of `[starts, clusters]`."""
        with torch.no_grad():
            tenth = (weights @ logits).topk(min(_TOP, logits.shape[-1])).indices[..., -1]
            spread = torch.einsum("se,nef,sf->ns", weights, covariances, weights).clamp(min=1e-30).sqrt()
        # [rows, starts or spellings, clusters]
        bars = logits[labels.items[:, None], :, tenth[labels.items]]
        own = logits[labels.items[:, None], :, labels.spellings]
        margins = ((own[:, :, None] - bars[:, None]) * weights).sum(-1).amax(1)
        soft = torch.sigmoid(margins / (_SOFTNESS * spread[labels.items]))
        return labels.shares @ soft, labels.shares @ (margins >= 0).float()

    # There are three starts: all the clusters equally, the best one alone, and the best three.
    alone = torch.eye(CLUSTERS, device=logits.device)
    soft, true = rates(alone)
    ranked = alone[(true + _TIE_BREAK * soft).argsort(descending=True)]
    weights = normalize(torch.stack([alone.sum(0), ranked[0], ranked[:3].sum(0)])).requires_grad_()
    optimizer = torch.optim.Adam([weights], lr=_LEARNING_RATE)
    best = (-1.0, 0.0, alone[0])
    for _ in range(_STEPS + 1):
        with torch.enable_grad():
            unit = normalize(weights)
            soft, true = rates(unit)
            (-soft.sum()).backward()
        true = true.where(_remainders(unit.detach(), mean_covariance) >= _SMALLEST_REMAINDER, -2.0)
        start = int((true + _TIE_BREAK * soft).argmax())
        if (score := (round(true[start].item(), 6), soft[start].item())) > best[:2]:
            best = (*score, unit[start].detach())
        optimizer.step()
        optimizer.zero_grad()
        weights.data = normalize(weights.data)
    return best[2].cpu(), best[0]


def _remainders(weights: Tensor, covariance: Tensor) -> Tensor:
    """Return each mix's spread of logits, as a share of what it would be if its clusters were unrelated.

    Small clusters share one Jacobian. Where items are missed, Adam shrinks their margins by setting those copies
    against each other, until nothing but rounding error is left of J. A small remainder reveals that.
    """
    mixed = ((weights @ covariance) * weights).sum(-1)
    unrelated = weights.square() @ covariance.diagonal()
    return (mixed.clamp(min=0) / unrelated).sqrt()
