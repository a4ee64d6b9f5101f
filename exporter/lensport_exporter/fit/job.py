"""Fit a lens into a folder, continuing whatever fit of the same kind is already there."""

import time
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from lensport.bundle import layout
from lensport.datasets.corpus import read_corpus
from lensport.datasets.items import EvaluationSet, read_set
from lensport.errors import LensportError
from lensport.progress import progress_bar
from lensport.terminal import note
from lensport.text.chat import Chat
from lensport.transcripts.record import Transcript
from lensport_exporter import versions
from lensport_exporter.fit import accumulate
from lensport_exporter.fit.batching import batching_that_fits
from lensport_exporter.fit.checkpoint import Checkpoint, Identity, Progress
from lensport_exporter.fit.clusters import find_clusters
from lensport_exporter.fit.meanfield.fit import fit_mean_field
from lensport_exporter.fit.processes import ProcessGroup, world_size
from lensport_exporter.fit.result import exact_matrices, lens_of, skipped_prompts
from lensport_exporter.fit.sampled import sample_prompts
from lensport_exporter.fit.tuning import tuning_questions
from lensport_exporter.lenses import convergence
from lensport_exporter.lenses.transports import CHECKPOINT, JacobianLens, write_lens
from lensport_exporter.model.loaded import LoadedModel
from lensport_schemas.recipe import MEAN_FIELD_METHODS, FitSettings

_SAMPLED_TOGETHER = 32


@dataclass(frozen=True, slots=True)
class FitJob:
    """A fit's settings, checked, with the corpus's texts if it has a file, and the sets that J++ is tuned on."""

    settings: FitSettings
    texts: list[str | Transcript] | None
    sets: list[EvaluationSet]

    def model_device(self, device: torch.device) -> torch.device:
        """Choose where to load the model.

        A mean-field fit moves one block at a time to the device, but sampling its prompts needs all of them there.
        """
        return torch.device("cpu") if self.settings.method in MEAN_FIELD_METHODS and self.texts is not None else device


def prepare_fit(settings: FitSettings, folder: Path) -> FitJob:
    """Check the settings and read the corpus. This needs no model, so a slip is reported at once."""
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
    if settings.tune_on and settings.method != "jpp":
        raise LensportError("--tune-on chooses J++'s weights, so it goes with --method jpp")
    if settings.method == "jpp" and settings.centering != "none":
        raise LensportError("J++'s weights are for a lens with no centering; drop --centering")
    if settings.method == "jpp" and not settings.tune_on:
        note("Warning: with no --tune-on, J++'s clusters weigh the same; running again with it repeats no prompt")
    if settings.method in MEAN_FIELD_METHODS:
        settings = _for_mean_field(settings)
    sets = [read_set(Path(name)) for name in settings.tune_on]
    if settings.corpus is None:
        return FitJob(settings, None, sets)
    texts = read_corpus(Path(settings.corpus), _prompts_needed(settings), settings.corpus_format, settings.column)
    return FitJob(settings, texts, sets)


def _for_mean_field(settings: FitSettings) -> FitSettings:
    if settings.estimator != "future_integrated":
        raise LensportError(f"--method {settings.method} has no --estimator {settings.estimator}; drop one of them")
    if world_size() > 1:
        raise LensportError(f"--method {settings.method} needs only one process; run it without torchrun")
    if settings.dtype != "float32":
        note("Warning: a mean-field fit computes one block at a time in float32, so --fit-dtype has no effect")
    return msgspec.structs.replace(settings, dtype="float32")


def _prompts_needed(settings: FitSettings) -> int:
    return max(settings.prompts, settings.cluster_prompts) if settings.method == "jpp" else settings.prompts


def open_checkpoint(loaded: LoadedModel, job: FitJob, folder: Path) -> Checkpoint:
    """Open the folder's fit, or start an empty one. A fit with other settings is refused."""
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
        prompts = progress.prompts if job.texts is None else _tokenized(loaded, job.texts, progress)
        checkpoint.adopt_prompts(prompts[: job.settings.prompts], folder)
    except LensportError:
        return False
    return True


def _tokenized(loaded: LoadedModel, texts: list[str | Transcript], progress: Progress) -> list[list[int]]:
    """Tokenize the corpus. A chat goes through the model's template, with its last turn closed."""
    length, prompter = progress.identity.max_seq_len, loaded.text.prompter
    prompts = []
    for number, text in enumerate(texts, 1):
        if isinstance(text, str):
            prompts.append(prompter.prompt_ids(text, length)[:length])
            continue
        chat = Chat(text.chat, text.tools, text.chat_template_kwargs or {}).closed()
        try:
            prompts.append(prompter.chat_ids(chat, length)[:length])
        except LensportError as error:
            raise LensportError(f"the corpus's prompt {number} is a chat that can't be read: {error}") from error
    return prompts


def fit_lens(loaded: LoadedModel, job: FitJob, folder: Path, group: ProcessGroup) -> JacobianLens | None:
    """Run the fit to its end. A group's leader writes the lens and returns it, and the others return None."""
    lens = (_fit_mean_field if job.settings.method in MEAN_FIELD_METHODS else _fit_exact)(loaded, job, folder, group)
    if lens is not None:
        write_lens(folder, lens)
        note(convergence.advice(lens.report.split_half_convergence, lens.description.n_prompts or 0))
        if job.settings.method in MEAN_FIELD_METHODS:
            note("That error is from the choice of prompts alone. A mean-field lens also differs from the exact one.")
    return lens


def _fit_mean_field(loaded: LoadedModel, job: FitJob, folder: Path, group: ProcessGroup) -> JacobianLens:
    checkpoint = _with_prompts(open_checkpoint(loaded, job, folder), loaded, job, folder)
    try:
        matrices = fit_mean_field(loaded.structure, checkpoint, folder, group.device, job.settings.batch_size)
    except torch.OutOfMemoryError as error:
        raise LensportError(
            "out of memory; run again with --batch-size 1 or --device cpu, and the fit resumes"
        ) from error
    return lens_of(checkpoint, loaded, job.settings, matrices)


def _fit_exact(loaded: LoadedModel, job: FitJob, folder: Path, group: ProcessGroup) -> JacobianLens | None:
    structure, settings = loaded.structure, job.settings
    identity = _identity(loaded, job)
    if len(set(map(msgspec.json.encode, group.everyone(identity)))) > 1:
        raise LensportError("the processes of this fit were given different models or settings")
    length = identity.max_seq_len - 1 - identity.skip_first
    choices = group.everyone(batching_that_fits(structure, length, group.size, settings.batch_size))
    batching = min(choices, key=lambda each: (each.sweep, each.batch))
    questions = tuning_questions(loaded, job.sets)
    held: list[Checkpoint] = []

    def prepare() -> tuple[Progress, NDArray[np.float32]]:
        held.append(_with_prompts(open_checkpoint(loaded, job, folder), loaded, job, folder))
        return held[0].progress, held[0].clusters

    progress, clusters = group.from_leader(prepare)
    try:
        if not group.leads:
            for _ in accumulate.bands(structure, progress, clusters, group, batching, folder):
                pass
            return None
        accumulate.lead(structure, held[0], group, batching, folder)
    except torch.OutOfMemoryError as error:
        raise LensportError(
            f"out of memory at --batch-size {batching.batch}; run again with less, and the fit resumes"
        ) from error
    return lens_of(held[0], loaded, settings, exact_matrices(held[0], loaded, batching.batch, questions))


def _identity(loaded: LoadedModel, job: FitJob) -> Identity:
    """Check the settings against the model, and collect those that must not change when a fit is resumed."""
    settings, depth = job.settings, loaded.structure.depth
    target = depth - 1 if settings.target_block is None else settings.target_block
    for flag, blocks in (("--sites", settings.sites or []), ("--target-block", [target])):
        if beyond := [block for block in blocks if block >= depth]:
            raise LensportError(f"{flag} names block {beyond[0]}, but this model has blocks 0 to {depth - 1}")
    if later := [block for block in settings.sites or [] if target < block < depth - 1]:
        raise LensportError(f"--sites names block {later[0]}, which comes after --target-block {target}")
    length = min(settings.max_seq_len, loaded.structure.context)
    if length < settings.skip_first + 2:
        raise LensportError(
            f"this model's context of {length} leaves no position after --skip-first {settings.skip_first}"
        )
    return Identity(
        weights=loaded.source.weights_fingerprint,
        config=loaded.source.config_fingerprint,
        estimator=settings.estimator,
        sites=[block for block in range(target) if settings.sites is None or block in settings.sites] + [target],
        max_seq_len=length,
        skip_first=settings.skip_first,
        seed=settings.seed,
        add_bos=loaded.text.prompter.rules.added_bos_id is not None,
        dtype=settings.dtype,
        sampled=job.texts is None,
        method=settings.method,
        target_block=target if target < depth - 1 else None,
        cluster_prompts=settings.cluster_prompts if settings.method == "jpp" else None,
    )


def _with_prompts(checkpoint: Checkpoint, loaded: LoadedModel, job: FitJob, folder: Path) -> Checkpoint:
    """Give the checkpoint this job's prompts, and J++ its clusters, and save it."""
    progress, prompter = checkpoint.progress, loaded.text.prompter
    skip = progress.identity.skip_first
    settings, unclustered = job.settings, job.settings.method == "jpp" and not checkpoint.clusters.size
    wanted = _prompts_needed(settings) if unclustered else settings.prompts
    if job.texts is None:
        prompts = _sampled(checkpoint, loaded, wanted, folder)
    else:
        prompts = _tokenized(loaded, job.texts[:wanted], progress)
    for number, ids in enumerate(prompts, 1):
        if not all(map(prompter.vocabulary.is_real, ids)):
            raise LensportError(f"{job.settings.corpus}, prompt {number}: it has a token that the model can't embed")
    # Which prompts are clustered does not depend on --prompts, so an extended fit equals a longer one.
    clustered = [ids for ids in prompts if accumulate.valid_positions(ids, skip)][: settings.cluster_prompts]
    prompts = prompts[: settings.prompts]
    skipped = len(skipped_prompts(prompts, skip))
    if skipped == len(prompts):
        raise LensportError(
            f"{job.settings.corpus}: no prompt has the {skip + 2} tokens that --skip-first {skip} needs"
        )
    if skipped:
        note(f"Warning: skipping {skipped} of {len(prompts)} prompts, which have fewer than {skip + 2} tokens")
    checkpoint.adopt_prompts(prompts, folder)
    if unclustered:
        note(f"Clustering the residuals of {len(clustered)} prompts")
        found = find_clusters(loaded.structure, clustered, progress.identity.sites[:-1], skip, settings.seed)
        checkpoint.clusters = found.numpy()
    if (progress.prompts_done or progress.rows_done) and settings.method not in MEAN_FIELD_METHODS:
        note(f"Resuming the fit in {folder} after {progress.prompts_done} prompts and {progress.rows_done} rows")
    folder.mkdir(parents=True, exist_ok=True)
    checkpoint.save(folder)
    if progress.prompts_done < len(prompts):
        # The report marks a finished fit. Without it, nobody takes the older J for this one.
        (folder / layout.FIT_REPORT).unlink(missing_ok=True)
    return checkpoint


def _sampled(checkpoint: Checkpoint, loaded: LoadedModel, count: int, folder: Path) -> list[list[int]]:
    """Sample prompts from the model. They are saved as they come, since a CPU takes minutes over them."""
    prompts, identity, saved = checkpoint.progress.prompts, checkpoint.progress.identity, time.monotonic()
    model, length = loaded.structure.model, identity.max_seq_len
    with progress_bar("Sampling prompts", count * length, min(count, len(prompts)) * length) as show:

        def show_batch(tokens: int) -> None:
            show(indices.start * length + len(indices) * tokens)

        for first in range(len(prompts), count, _SAMPLED_TOGETHER):
            indices = range(first, min(first + _SAMPLED_TOGETHER, count))
            prompts += sample_prompts(model, loaded.text, length, identity.seed, indices, show_batch)
            if time.monotonic() - saved >= accumulate.SECONDS_BETWEEN_SAVES:
                folder.mkdir(parents=True, exist_ok=True)
                checkpoint.save(folder)
                saved = time.monotonic()
    return prompts[:count]
