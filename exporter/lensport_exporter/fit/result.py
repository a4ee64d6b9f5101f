"""A finished fit's sums as a lens, with its report."""

from pathlib import Path

import msgspec
import numpy as np
import torch

from lensport.bundle import fingerprints
from lensport.datasets.items import Question
from lensport_exporter.fit import accumulate
from lensport_exporter.fit.checkpoint import Checkpoint
from lensport_exporter.fit.tuning import mix_experts
from lensport_exporter.lenses import convergence
from lensport_exporter.lenses.transports import METHOD_NAMES, Centering, Description, FitPrompt, JacobianLens
from lensport_exporter.model.loaded import LoadedModel
from lensport_schemas.manifest import LensOrigin
from lensport_schemas.recipe import FitSettings
from lensport_schemas.reports import CorpusInfo, FitReport, Fitting, SkippedPrompt


def skipped_prompts(prompts: list[list[int]], skip: int) -> list[SkippedPrompt]:
    return [
        SkippedPrompt(index, len(ids), f"fewer than {skip + 2} tokens")
        for index, ids in enumerate(prompts)
        if not accumulate.valid_positions(ids, skip)
    ]


def lens_of(
    checkpoint: Checkpoint, loaded: LoadedModel, settings: FitSettings, batch: int, questions: list[Question]
) -> JacobianLens:
    progress, identity, source = checkpoint.progress, checkpoint.progress.identity, loaded.source
    count, width = sum(progress.counts), loaded.structure.width
    *sources, target = identity.sites
    last = loaded.structure.depth - 1
    if identity.method == "jpp":
        matrices, tuning = mix_experts(checkpoint, loaded, questions)
    else:
        matrices, tuning = list(checkpoint.halves.sum(0) / np.float32(count)), None
    transports = dict(zip(sources, matrices, strict=True)) | dict.fromkeys(
        (target, last), np.eye(width, dtype=np.float32)
    )
    means = (checkpoint.residual_sums / progress.positions).astype(np.float32)
    centering = Centering(dict(zip(identity.sites, means, strict=True)) | {last: means[-1]}, means[-1])
    counts = np.maximum(progress.counts, 1)[:, None, None]
    halves = (list(checkpoint.halves[:, site] / counts) for site in range(len(sources)))
    report = FitReport(
        method=METHOD_NAMES[identity.method],
        estimator_kind=identity.estimator,
        corpus=CorpusInfo(
            source=Path(settings.corpus).name if settings.corpus else "sampled from the model at temperature 1",
            fingerprint=fingerprints.of_bytes(msgspec.json.encode(progress.prompts)),
            prompts=len(progress.prompts),
            valid_positions=progress.positions,
        ),
        fitting=Fitting(
            model=source.name,
            revision=source.revision,
            weights_fingerprint=identity.weights,
            depth=loaded.structure.depth,
            width=width,
            sites=list(transports),
            n_prompts=count,
            max_seq_len=identity.max_seq_len,
            skip_first_positions=identity.skip_first,
            seed=identity.seed,
            add_bos=identity.add_bos,
            centering=settings.centering,
            device=loaded.structure.model.device.type,
            dtype=identity.dtype,
            batch_size=batch,
            threads=torch.get_num_threads(),
            libraries=progress.libraries,
        ),
        skipped_prompts=skipped_prompts(progress.prompts, identity.skip_first),
        split_half_convergence=convergence.split_half(sources, halves, progress.counts),
        tuning=tuning,
    )
    description = Description(
        method=identity.method,
        target_block=target,
        n_prompts=count,
        add_bos=identity.add_bos,
        model_name=source.name,
        weights_fingerprint=identity.weights,
        tuned_on=sorted({question.key for question in questions}),
    )
    return JacobianLens(
        transports=transports,
        centering=centering if settings.centering == "affine" else None,
        description=description,
        report=report,
        prompts=[FitPrompt(loaded.text.prompter.vocabulary.text_of(*ids), ids) for ids in progress.prompts],
        origin=LensOrigin(source="fitted during export", fingerprint=None, model_match="fingerprint", notes=[]),
    )
