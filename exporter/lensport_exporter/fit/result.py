"""Turn a finished fit's sums into a lens and its report."""

from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np
import torch

from lensport.bundle import fingerprints
from lensport.datasets.items import Question
from lensport_exporter.fit import accumulate
from lensport_exporter.fit.checkpoint import Checkpoint
from lensport_exporter.fit.tuning import mix_clusters
from lensport_exporter.lenses import convergence
from lensport_exporter.lenses.transports import METHOD_NAMES, Centering, Description, FitPrompt, Floats, JacobianLens
from lensport_exporter.model.loaded import LoadedModel
from lensport_schemas.manifest import LensOrigin
from lensport_schemas.recipe import FitSettings
from lensport_schemas.reports import Agreement, CorpusInfo, FitReport, Fitting, SkippedPrompt, Tuning


@dataclass(frozen=True, slots=True)
class Matrices:
    """The result of any method of fitting: J for each site but the target, and what the report says about the fit."""

    transports: list[Floats]
    agreements: list[Agreement] | None
    device: str
    batch_size: int
    tuning: list[Tuning] | None = None
    tuned_on: list[str] = field(default_factory=list)


def skipped_prompts(prompts: list[list[int]], skip: int) -> list[SkippedPrompt]:
    """List the prompts that are too short to have a valid position."""
    return [
        SkippedPrompt(index, len(ids), f"fewer than {skip + 2} tokens")
        for index, ids in enumerate(prompts)
        if not accumulate.valid_positions(ids, skip)
    ]


def exact_matrices(checkpoint: Checkpoint, loaded: LoadedModel, batch: int, questions: list[Question]) -> Matrices:
    """Average an exact fit's sums, or for J++ mix its clusters with weights that are tuned on `questions`."""
    progress = checkpoint.progress
    sources = checkpoint.progress.identity.sites[:-1]
    if progress.identity.method == "jpp":
        transports, tuning = mix_clusters(checkpoint, loaded, questions)
    else:
        transports = list(checkpoint.halves.sum(0) / np.float32(sum(progress.counts)))
        tuning = None
    counts = np.maximum(progress.counts, 1)[:, None, None]
    halves = (list(checkpoint.halves[:, site] / counts) for site in range(len(sources)))
    return Matrices(
        transports,
        convergence.split_half(sources, halves, progress.counts),
        device=loaded.structure.model.device.type,
        batch_size=batch,
        tuning=tuning,
        tuned_on=sorted({question.key for question in questions}),
    )


def lens_of(checkpoint: Checkpoint, loaded: LoadedModel, settings: FitSettings, matrices: Matrices) -> JacobianLens:
    """Assemble the lens: the matrices, identities at the target and the last block, the means and the report."""
    progress = checkpoint.progress
    identity = checkpoint.progress.identity
    source = loaded.source
    count = sum(progress.counts)
    width = loaded.structure.width
    *sources, target = identity.sites
    last = loaded.structure.depth - 1
    transports = dict(zip(sources, matrices.transports, strict=True))
    transports |= dict.fromkeys((target, last), np.eye(width, dtype=np.float32))
    means = (checkpoint.residual_sums / progress.positions).astype(np.float32)
    centering = Centering(dict(zip(identity.sites, means, strict=True)) | {last: means[-1]}, means[-1])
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
            device=matrices.device,
            dtype=identity.dtype,
            batch_size=matrices.batch_size,
            threads=torch.get_num_threads(),
            libraries=progress.libraries,
        ),
        skipped_prompts=skipped_prompts(progress.prompts, identity.skip_first),
        split_half_convergence=matrices.agreements,
        tuning=matrices.tuning,
    )
    description = Description(
        method=identity.method,
        target_block=target,
        n_prompts=count,
        add_bos=identity.add_bos,
        model_name=source.name,
        weights_fingerprint=identity.weights,
        tuned_on=matrices.tuned_on,
    )
    return JacobianLens(
        transports=transports,
        centering=centering if settings.centering == "affine" else None,
        description=description,
        report=report,
        prompts=[FitPrompt(loaded.text.prompter.vocabulary.text_of(*ids), ids) for ids in progress.prompts],
        origin=LensOrigin(source="fitted during export", fingerprint=None, model_match="fingerprint", notes=[]),
    )
