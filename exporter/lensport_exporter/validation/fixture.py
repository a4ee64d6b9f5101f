"""The golden fixture in the form that the protocol's other server writes: its keys, and `golden.safetensors`."""

from pathlib import Path

import msgspec
import torch
from torch import Tensor

from lensport.bundle import layout
from lensport.bundle.folder import Bundle
from lensport.bundle.tensors import write_tensors
from lensport_exporter.lenses.transports import JacobianLens
from lensport_exporter.model.loaded import LoadedModel
from lensport_exporter.validation.check import rounded
from lensport_exporter.validation.reference import Reference
from lensport_schemas.messages import TopToken
from lensport_schemas.reports import Golden, GoldenReadout

# The other server's fixture has this many top tokens for a site, and for the model's output.
_SITE_TOP = 5
_FINAL_TOP = 8


def with_fixture(
    golden: Golden, bundle: Bundle, loaded: LoadedModel, lens: JacobianLens, reference: Reference
) -> Golden:
    """Add the short case's top tokens at the first, middle and last sites to `golden`, and write its tensors."""
    vocabulary, head, model = loaded.text.prompter.vocabulary, loaded.structure.head, bundle.manifest.model
    token_ids, real = golden.cases[0].token_ids, torch.from_numpy(vocabulary.real)
    residuals = reference.residuals[:, : len(token_ids)]
    selected = {bundle.sites[index]: lens.blocks[index] for index in (0, len(bundle.sites) // 2, -1)}

    def best(rows: Tensor, count: int) -> list[list[TopToken]]:
        top = head(rows).masked_fill(~real, -torch.inf).topk(min(count, int(real.sum())))
        return [
            [
                TopToken(i, vocabulary.text_of(i), rounded(x, 8), rank)
                for rank, (i, x) in enumerate(zip(*row, strict=True), 1)
            ]
            for row in zip(top.indices.tolist(), top.values.tolist(), strict=True)
        ]

    readouts = {}
    for site, block in selected.items():
        projected = torch.from_numpy(lens.project(block, residuals[block].numpy()))
        pairs = zip(best(residuals[block], _SITE_TOP), best(projected, _SITE_TOP), strict=True)
        readouts[site] = [GoldenReadout(position, *pair) for position, pair in enumerate(pairs)]
    tensors = {f"activation.{site}": residuals[block] for site, block in selected.items()}
    tensors |= {f"target.{bundle.manifest.target_site.id}": residuals[-1], "logits.final": head(residuals[-1])}
    with (bundle.folder / layout.GOLDEN_TENSORS).open("wb") as file:
        write_tensors(file, {name: tensor[None].numpy() for name, tensor in tensors.items()})
    return msgspec.structs.replace(
        golden,
        raw_text=vocabulary.text_of(*token_ids),
        formatted_text=vocabulary.text_of(*token_ids),
        token_ids=token_ids,
        token_strings=[vocabulary.text_of(token_id) for token_id in token_ids],
        model_revision=model.revision,
        weights_fingerprint=model.weights_fingerprint,
        tokenizer_fingerprint=model.tokenizer_fingerprint,
        sites=bundle.sites,
        selected_sites=list(selected),
        tensor_artifact=Path(layout.GOLDEN_TENSORS).name,
        final_top_k=best(residuals[-1], _FINAL_TOP),
        readouts=readouts,
    )
