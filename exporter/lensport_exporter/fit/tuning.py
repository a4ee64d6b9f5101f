"""J++'s last steps (Ayonrinde and Lindsey): each cluster's expert, and the weights that mix a site's experts into J.

An expert's logits are taken with the final norm's scale left out. They are then linear in J, so the weighted sum of
the experts' logits ranks tokens as the weighted sum of the experts does.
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

_FEWEST_POSITIONS = 50
_ITEMS_PER_TUNED = 5
_TOP, _STEPS, _LEARNING_RATE, _SOFTNESS = 10, 200, 0.05, 0.1
_SMALLEST_REMAINDER = 0.05


@dataclass(frozen=True, slots=True)
class Labels:
    """A row for each intermediate of each item."""

    items: Tensor  # [rows]
    spellings: Tensor  # [rows, 2]: places among the word tokens
    shares: Tensor  # [rows]: an item's add up to 1 over the number of items


def tuning_questions(loaded: LoadedModel, sets: Sequence[EvaluationSet]) -> list[Question]:
    """A fifth of each set's usable items, chosen by their hash, so that neither order nor model changes the choice."""
    prompter, chosen = loaded.text.prompter, []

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
    """J for each site but the target. With no questions, the experts weigh the same."""
    structure, blocks = loaded.structure, checkpoint.progress.identity.sites[:-1]
    head, words = structure.head, torch.from_numpy(np.flatnonzero(loaded.text.prompter.vocabulary.words))
    residuals = [_last_residuals(loaded, question, blocks) for question in questions]
    matrices, reports = [], []
    with progress_bar("Weighing the clusters", len(blocks)) as show:
        for site, block in enumerate(blocks):
            jacobians = torch.from_numpy(cluster_jacobians(checkpoint, site))
            weights, hit_rate = normalize(torch.ones(CLUSTERS), dim=0), None
            if questions:
                carried = torch.einsum("eoi,ni->neo", jacobians, torch.stack([each[site] for each in residuals]))
                carried = carried - carried.mean(-1, keepdim=True) if head.norm.centered else carried
                scaled = carried.to(head.weight.device) * head.norm.gain.to(head.weight.device)
                logits = torch.cat([scaled @ head.weight[ids].float().T for ids in words.split(8192)], -1)
                weights, hit_rate = _best_weights(logits, _labels(questions, words, logits.device))
            matrices.append(torch.einsum("e,eoi->oi", weights, jacobians).numpy())
            reports.append(Tuning(site_id(block), checkpoint.cluster_sizes[site].tolist(), weights.tolist(), hit_rate))
            show(site + 1)
    return matrices, reports


def cluster_jacobians(checkpoint: Checkpoint, site: int) -> Floats:
    """`[clusters, out, in]`: each cluster's mean over its positions, or the mean over all if it has too few."""
    sums, sizes = checkpoint.cluster_sums[:, site], checkpoint.cluster_sizes[site, :, None, None]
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
    """From `[items, experts, words]`. Adam climbs a soft hit rate, and the iterate with the best true one is kept."""
    centered = logits - logits.mean(-1, keepdim=True)
    covariances = centered @ centered.mT / logits.shape[-1]
    mean_covariance = covariances.mean(0)

    def rates(weights: Tensor) -> tuple[Tensor, Tensor]:
        """The soft and the true hit rate of each row of `[starts, experts]`."""
        with torch.no_grad():
            tenth = (weights @ logits).topk(min(_TOP, logits.shape[-1])).indices[..., -1]
            spread = torch.einsum("se,nef,sf->ns", weights, covariances, weights).clamp(min=1e-30).sqrt()
        # [rows, starts or spellings, experts]
        bars = logits[labels.items[:, None], :, tenth[labels.items]]
        own = logits[labels.items[:, None], :, labels.spellings]
        margins = ((own[:, :, None] - bars[:, None]) * weights).sum(-1).amax(1)
        soft = torch.sigmoid(margins / (_SOFTNESS * spread[labels.items]))
        return labels.shares @ soft, labels.shares @ (margins >= 0).float()

    # The soft rate only breaks ties between true ones.
    alone = torch.eye(CLUSTERS, device=logits.device)
    soft, true = rates(alone)
    ranked = alone[(true + 1e-4 * soft).argsort(descending=True)]
    weights = normalize(torch.stack([alone.sum(0), ranked[0], ranked[:3].sum(0)])).requires_grad_()
    optimizer, best = torch.optim.Adam([weights], lr=_LEARNING_RATE), (-1.0, 0.0, alone[0])
    for _ in range(_STEPS + 1):
        with torch.enable_grad():
            unit = normalize(weights)
            soft, true = rates(unit)
            (-soft.sum()).backward()
        true = true.where(_remainders(unit.detach(), mean_covariance) >= _SMALLEST_REMAINDER, -2.0)
        start = int((true + 1e-4 * soft).argmax())
        if (score := (round(true[start].item(), 6), soft[start].item())) > best[:2]:
            best = (*score, unit[start].detach())
        optimizer.step()
        optimizer.zero_grad()
        weights.data = normalize(weights.data)
    return best[2].cpu(), best[0]


def _remainders(weights: Tensor, covariance: Tensor) -> Tensor:
    """Each mix's spread of logits, as a share of what it would be if its experts were unrelated.

    Small clusters share one expert. Where items are missed, Adam shrinks their margins by setting those copies against
    each other, until nothing but rounding is left of J.
    """
    mixed, unrelated = ((weights @ covariance) * weights).sum(-1), weights.square() @ covariance.diagonal()
    return (mixed.clamp(min=0) / unrelated).sqrt()
