"""Fit a lens into a folder, continuing whatever fit of the same kind is already there."""

from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import torch

from lensport.bundle import fingerprints, layout
from lensport.datasets.corpus import read_corpus
from lensport.errors import LensportError
from lensport.terminal import note
from lensport_exporter import versions
from lensport_exporter.fit import accumulate, convergence
from lensport_exporter.fit.batching import batching_that_fits
from lensport_exporter.fit.checkpoint import Checkpoint, Identity, Progress
from lensport_exporter.fit.processes import ProcessGroup
from lensport_exporter.fit.sampled import sample_prompt
from lensport_exporter.lenses.transports import CHECKPOINT, Centering, FitPrompt, JacobianLens, write_lens
from lensport_exporter.model.loaded import LoadedModel
from lensport_exporter.progress import progress_bar
from lensport_schemas.manifest import LensOrigin
from lensport_schemas.recipe import FitSettings
from lensport_schemas.reports import CorpusInfo, FitReport, Fitting, SkippedPrompt


@dataclass(frozen=True, slots=True)
class FitJob:
    """A fit's settings, checked, with the corpus's texts if it has a file."""

    settings: FitSettings
    texts: list[str] | None


def prepare_fit(settings: FitSettings, folder: Path) -> FitJob:
    """Every check that needs no model, so that a slip is reported at once."""
    if settings.max_seq_len < settings.skip_first + 2:
        raise LensportError(
            f"--max-seq-len {settings.max_seq_len} leaves no position after --skip-first {settings.skip_first}"
        )
    visible = (
        [path for path in folder.iterdir() if path.name[0] != "." and path.name != "lost+found"]
        if folder.is_dir()
        else []
    )
    if folder.is_file() or (visible and not (folder / CHECKPOINT).exists()):
        raise LensportError(f"{folder} exists and is not a fit's folder; choose another --out")
    if settings.corpus is None:
        return FitJob(settings, None)
    return FitJob(
        settings,
        read_corpus(Path(settings.corpus), settings.prompts, settings.corpus_format, settings.column),
    )


def open_checkpoint(loaded: LoadedModel, job: FitJob, folder: Path) -> Checkpoint:
    """The folder's fit if this job continues it, or else an empty one."""
    identity, libraries = _identity(loaded, job), versions.versions(versions.FIT)
    if not (folder / CHECKPOINT).exists():
        return Checkpoint.empty(identity, libraries, loaded.structure.width)
    checkpoint = Checkpoint.load(folder)
    checkpoint.require_identity(identity, folder)
    for name, version in libraries.items():
        if version not in (before := checkpoint.progress.libraries.get(name, "")).split(", "):
            note(f"Warning: this fit began under {name} {before} and continues under {version}")
            checkpoint.progress.libraries[name] = f"{before}, {version}"
    return checkpoint


def continues(loaded: LoadedModel, job: FitJob, folder: Path) -> bool:
    """Whether the folder holds a fit that this job would resume."""
    if not (folder / CHECKPOINT).is_file():
        return False
    try:
        checkpoint = open_checkpoint(loaded, job, folder)
        progress = checkpoint.progress
        prompts = (
            progress.prompts[: job.settings.prompts] if job.texts is None else _tokenized(loaded, job.texts, progress)
        )
        checkpoint.adopt_prompts(prompts, folder)
    except LensportError:
        return False
    return True


def _tokenized(loaded: LoadedModel, texts: list[str], progress: Progress) -> list[list[int]]:
    length = progress.identity.max_seq_len
    return [loaded.text.prompter.prompt_ids(text, length)[:length] for text in texts]


def fit_lens(loaded: LoadedModel, job: FitJob, folder: Path, group: ProcessGroup) -> JacobianLens | None:
    """The leader writes the lens and returns it. The others of a group only compute."""
    structure, settings = loaded.structure, job.settings
    identity = _identity(loaded, job)
    if len(set(map(msgspec.json.encode, group.everyone(identity)))) > 1:
        raise LensportError("the processes of this fit were given different models or settings")
    length = identity.max_seq_len - 1 - identity.skip_first
    choices = group.everyone(batching_that_fits(structure, length, group.size, settings.batch_size))
    batching = min(choices, key=lambda each: (each.sweep, each.batch))
    held: list[Checkpoint] = []

    def prepare() -> Checkpoint:
        held.append(_with_prompts(open_checkpoint(loaded, job, folder), loaded, job, folder))
        return held[0]

    progress = group.from_leader(lambda: prepare().progress)
    try:
        if not group.leads:
            for _ in accumulate.bands(structure, progress, group, batching):
                pass
            return None
        accumulate.lead(structure, held[0], group, batching, folder)
    except torch.OutOfMemoryError as error:
        raise LensportError(
            f"out of memory at --batch-size {batching.batch}; run again with less, and the fit resumes"
        ) from error
    lens = _lens_of(held[0], loaded, settings, batching.batch)
    write_lens(folder, lens)
    note(convergence.advice(lens.report.split_half_convergence, sum(progress.counts)))
    return lens


def _identity(loaded: LoadedModel, job: FitJob) -> Identity:
    settings, depth = job.settings, loaded.structure.depth
    if beyond := [block for block in settings.sites or [] if block >= depth]:
        raise LensportError(f"--sites names block {beyond[0]}, but this model has blocks 0 to {depth - 1}")
    length = min(settings.max_seq_len, loaded.structure.context)
    if length < settings.skip_first + 2:
        raise LensportError(
            f"this model's context of {length} leaves no position after --skip-first {settings.skip_first}"
        )
    return Identity(
        weights=loaded.source.weights_fingerprint,
        config=loaded.source.config_fingerprint,
        estimator=settings.estimator,
        sites=sorted({*(range(depth) if settings.sites is None else settings.sites), depth - 1}),
        max_seq_len=length,
        skip_first=settings.skip_first,
        seed=settings.seed,
        add_bos=loaded.text.prompter.rules.added_bos_id is not None,
        dtype=settings.dtype,
        sampled=job.texts is None,
    )


def _with_prompts(checkpoint: Checkpoint, loaded: LoadedModel, job: FitJob, folder: Path) -> Checkpoint:
    progress, prompter = checkpoint.progress, loaded.text.prompter
    length, skip = progress.identity.max_seq_len, progress.identity.skip_first
    if job.texts is None:
        prompts = progress.prompts[: job.settings.prompts]
        with progress_bar("Sampling prompts", job.settings.prompts, len(prompts)) as report:
            for index in range(len(prompts), job.settings.prompts):
                prompts.append(sample_prompt(loaded.structure.model, loaded.text, length, job.settings.seed, index))
                report(index + 1)
    else:
        prompts = _tokenized(loaded, job.texts, progress)
    for number, ids in enumerate(prompts, 1):
        if not all(map(prompter.vocabulary.is_real, ids)):
            raise LensportError(f"{job.settings.corpus}, prompt {number}: it has a token that the model can't embed")
    skipped = len(_skipped(prompts, skip))
    if skipped == len(prompts):
        raise LensportError(
            f"{job.settings.corpus}: no prompt has the {skip + 2} tokens that --skip-first {skip} needs"
        )
    if skipped:
        note(f"Warning: skipping {skipped} of {len(prompts)} prompts, which have fewer than {skip + 2} tokens")
    checkpoint.adopt_prompts(prompts, folder)
    if progress.prompts_done or progress.rows_done:
        note(f"Resuming the fit in {folder} after {progress.prompts_done} prompts and {progress.rows_done} rows")
    folder.mkdir(parents=True, exist_ok=True)
    checkpoint.save(folder)
    if progress.prompts_done < len(prompts):
        # The report marks a finished fit. Without it, nobody takes the older J for this one.
        (folder / layout.FIT_REPORT).unlink(missing_ok=True)
    return checkpoint


def _skipped(prompts: list[list[int]], skip: int) -> list[SkippedPrompt]:
    return [
        SkippedPrompt(index, len(ids), f"fewer than {skip + 2} tokens")
        for index, ids in enumerate(prompts)
        if not accumulate.valid_positions(ids, skip)
    ]


def _lens_of(checkpoint: Checkpoint, loaded: LoadedModel, settings: FitSettings, batch: int) -> JacobianLens:
    progress, identity, source = checkpoint.progress, checkpoint.progress.identity, loaded.source
    count, width = sum(progress.counts), loaded.structure.width
    matrices = [*(checkpoint.halves.sum(0) / np.float32(count)), np.eye(width, dtype=np.float32)]
    means = (checkpoint.residual_sums / progress.positions).astype(np.float32)
    centering = Centering(dict(zip(identity.sites, means, strict=True)), means[-1])
    report = FitReport(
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
            sites=identity.sites,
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
        skipped_prompts=_skipped(progress.prompts, identity.skip_first),
        split_half_convergence=convergence.split_half(checkpoint),
    )
    return JacobianLens(
        transports=dict(zip(identity.sites, matrices, strict=True)),
        centering=centering if settings.centering == "affine" else None,
        n_prompts=count,
        report=report,
        prompts=[FitPrompt(loaded.text.prompter.vocabulary.text_of(*ids), ids) for ids in progress.prompts],
        origin=LensOrigin(source="fitted during export", fingerprint=None, model_match="fingerprint", notes=[]),
    )
