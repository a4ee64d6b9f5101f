"""`lensport inspect` and `lensport push`"""

from contextlib import closing
from typing import Annotated

import msgspec
import typer

from lensport.bundle.folder import locate, open_bundle, read_manifest
from lensport.bundle.lenses import listed_lenses
from lensport.cli import options
from lensport.client.remote import Remote
from lensport.errors import LensportError, first_line
from lensport.terminal import note, printable
from lensport_schemas.manifest import Manifest, NamedLens

_MATCHES = {
    "fingerprint": "fitted on these weights",
    "name": "listed for this model",
    "unchecked": "not known to be this model's",
    "other": "fitted on another model",
}


def inspect(source: options.SourceArgument, as_json: options.JsonOption = False) -> None:
    """Say what a bundle holds, without loading it. --json prints its manifest."""
    manifest, digest = _manifest_of(source)
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(manifest)).decode())
        return
    build, chat = manifest.lensport, manifest.chat
    rows = [
        ("Model", f"{manifest.model.repo_id} at {manifest.model.revision} ({manifest.model.architecture})"),
        ("Digest", f"{digest} (bundle format {build.format_version})"),
        ("Weights", " and ".join(filter(None, (build.recipe.quantize, build.dtype)))),
        ("Size", f"{sum(file.size for file in build.files.values()) / 1e6:,.1f} MB in {len(build.files)} files"),
        ("Sites", f"blocks {_ranges([site.order for site in manifest.sites])}, of width {manifest.target_site.width}"),
        ("Tokens", f"{manifest.tokenizer.vocabulary_size}; {manifest.sequence.bos_policy}"),
        ("Context", str(build.context_length)),
        ("Chat", ", ".join(chat.supported_roles) + "; thinking switch" * (chat.thinking_mode is True) or "no template"),
        ("Decoder", "fused" if build.fused else f"portable only: {build.unfused_reason or 'format 1'}"),
        *(("Lens", _lens_line(lens)) for lens in listed_lenses(manifest)),
        *(("Note", f"{lens.name}: {text}") for lens in listed_lenses(manifest) for text in lens.origin.notes),
    ]
    for label, text in rows:
        print(f"{label:<9}{printable(text)}")


def push(
    bundle: options.BundleArgument,
    repo: Annotated[str, typer.Argument(help="The repository, as owner/name. It is created if it is new.")],
    private: Annotated[bool, typer.Option("--private/--public", help="Who can see a new repository.")] = True,
    branch: Annotated[
        str | None, typer.Option(help="The branch to upload to, which must exist.", show_default="main")
    ] = None,
) -> None:
    """Check a bundle, upload it to the Hub in one commit, and print the name that serves exactly that."""
    from lensport.bundle import hub

    opened = open_bundle(bundle)
    commit = hub.upload_bundle(opened.folder, list(opened.manifest.lensport.files), repo, branch, private=private)
    note(f"Pushed {opened.digest}. It holds the model's weights, so the model's licence applies.")
    print(printable(f"{repo}@{commit}"))


def _manifest_of(source: str) -> tuple[Manifest, str | None]:
    if not source.startswith(("http://", "https://")):
        return read_manifest(locate(source, manifest_only=True))
    with closing(Remote(source, None)) as remote:
        try:
            manifest = msgspec.convert(remote.manifest(), Manifest)
        except msgspec.ValidationError as error:
            raise LensportError(f"{source} does not serve a lensport bundle: {first_line(error)}") from error
    return manifest, manifest.lensport.serving.digest if manifest.lensport.serving else None


def _lens_line(lens: NamedLens) -> str:
    parts = [
        f"{lens.name}: method {lens.method}{' (an approximation)' * lens.approximate}",
        f"{lens.n_prompts or 'unknown'} prompts",
        f"blocks {_ranges(lens.blocks)} to block {lens.target_block}",
        _MATCHES[lens.origin.model_match],
        lens.origin.source,
    ]
    return ", ".join(parts)


def _ranges(blocks: list[int]) -> str:
    starts, ends = ([block for block in blocks if block + step not in blocks] for step in (-1, 1))
    return ",".join(str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True))
