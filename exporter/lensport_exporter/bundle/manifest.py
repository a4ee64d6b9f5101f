"""Describe a bundle in its manifest, and seal it with every file's hash."""

from pathlib import Path

import msgspec

from lensport.backend.decoders.decoder import EDIT_ROWS
from lensport.bundle import fingerprints, layout
from lensport.errors import InvalidRequest
from lensport.text.chat import Chat
from lensport_exporter import atomic, versions
from lensport_exporter.bundle.lenses import named_lens
from lensport_exporter.graphs.decoder import Decoders
from lensport_exporter.lenses.named import FIRST_NAME, parse_lens
from lensport_exporter.lenses.transports import METHOD_NAMES, JacobianLens
from lensport_exporter.model.loaded import LoadedModel
from lensport_exporter.model.tokenizer import Text
from lensport_schemas import manifest as types
from lensport_schemas.recipe import Recipe

# For each estimator, these are the protocol's `estimator` and `target_position_policy`.
_ESTIMATORS = {
    "future_integrated": (
        "gradients summed over present and later positions, averaged over sources",
        "all valid positions",
    ),
    "same_position": ("same-position gradients, separated by random signs", "the source position"),
    None: ("not recorded in the imported lens", None),
}


def describe(
    folder: Path,
    loaded: LoadedModel,
    recipe: Recipe,
    lens: JacobianLens,
    decoders: Decoders,
    unembedding_key: str,
) -> types.Manifest:
    """Build the manifest. It lists the files that are now in `folder`, but `seal` adds their hashes."""
    source = loaded.source
    text = loaded.text
    width = loaded.structure.width
    vocabulary = text.prompter.vocabulary
    rules = text.prompter.rules
    tokenizer_fingerprint = fingerprints.of_bytes(text.tokenizer_json.encode())
    chat = _chat(text)
    adds_bos = text.prompter.prompt_ids("")[:1] == [text.reference.bos_token_id]
    return types.Manifest(
        model=types.ModelInfo(
            repo_id=source.name,
            revision=source.revision,
            checkpoint=" merged into ".join(f"{each.name}@{each.revision}" for each in (source, source.base) if each),
            architecture=type(loaded.structure.model).__name__,
            weights_fingerprint=source.weights_fingerprint,
            config_fingerprint=source.config_fingerprint,
            tokenizer_fingerprint=tokenizer_fingerprint,
            chat_template_fingerprint=chat.template_fingerprint,
            hf_files=source.all_files,
        ),
        tokenizer=types.TokenizerInfo(
            kind=vocabulary.kind,
            vocabulary_size=int(vocabulary.real.sum()),
            byte_vocab=vocabulary.covers_all_bytes,
            special_tokens=[vocabulary.text_of(token_id) for token_id in vocabulary.special_ids],
            fingerprint=tokenizer_fingerprint,
        ),
        chat=chat,
        sequence=types.SequenceInfo(bos_policy="a prompt starts with the BOS" if adds_bos else "no BOS is added"),
        target_site=types.TargetSite(width=width),
        sites=[_site(index, block, width, lens.centering is not None) for index, block in enumerate(lens.blocks)],
        lens=_lens(lens),
        validation=types.ValidationInfo(status="pass"),
        lensport=types.Build(
            recipe=recipe,
            libraries=versions.versions(versions.EXPORT),
            dtype=recipe.dtype,
            context_length=loaded.structure.context,
            states=decoders.states,
            fused=decoders.fused,
            unfused_reason=decoders.unfused_reason,
            webgpu_states=decoders.webgpu_states,
            text=rules,
            unembedding_key=unembedding_key,
            lens_origin=lens.origin,
            lenses=[named_lens(folder, layout.TRANSPORTS, parse_lens(recipe.lens or "").name or FIRST_NAME, lens)],
            edit_rows=EDIT_ROWS,
            logit_scale=loaded.structure.head.scale,
            logit_softcap=loaded.structure.head.softcap,
            files=dict.fromkeys(_names(folder), types.FileInfo("", 0)),
        ),
    )


def seal(folder: Path, manifest: types.Manifest) -> str:
    """Write the manifest with every file's hash, and return the manifest's own hash, which is the bundle's digest."""
    hashes = fingerprints.of_files(folder, _names(folder))
    files = {name: types.FileInfo(found, (folder / name).stat().st_size) for name, found in hashes.items()}
    build = msgspec.structs.replace(manifest.lensport, files=files)
    atomic.write_json(folder / layout.MANIFEST, msgspec.structs.replace(manifest, lensport=build))
    digest = fingerprints.of_file(folder / layout.MANIFEST)
    (folder / layout.DIGEST).write_bytes(layout.digest_line(digest))
    return digest


def _names(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def _site(index: int, block: int, width: int, centered: bool) -> types.Site:
    mean_key = layout.source_mean_key(index) if centered else None
    return types.Site(
        id=types.site_id(block),
        display_name=f"Block {block}",
        order=block,
        width=width,
        parent_stage=f"decoder.block.{block:03d}",
        transport=types.Transport(
            tensor_key=layout.transport_key(index), shape=(width, width), source_mean_key=mean_key
        ),
    )


def _lens(lens: JacobianLens) -> types.LensInfo:
    fitting = lens.report.fitting
    (estimator, targets) = _ESTIMATORS[lens.report.estimator_kind]
    affine = types.CenteringInfo("affine", layout.TARGET_MEAN_KEY)
    return types.LensInfo(
        method=METHOD_NAMES[lens.description.method],
        estimator=estimator,
        estimator_kind=lens.report.estimator_kind,
        centering=affine if lens.centering else types.CenteringInfo("none", None),
        n_prompts=lens.description.n_prompts,
        max_seq_len=fitting.max_seq_len if fitting else None,
        skip_first_positions=fitting.skip_first_positions if fitting else None,
        target_position_policy=targets,
    )


def _chat(text: Text) -> types.ChatInfo:
    """Find what the chat template supports by rendering small chats, since a template declares none of it."""
    template = text.prompter.templates.get("default")
    vocabulary = text.prompter.vocabulary
    rules = text.prompter.rules
    if template is None:
        return types.ChatInfo()

    def rendered(*roles: str, generation_prompt: bool | None = False) -> str:
        messages = [{"role": role, "content": f"said by {role}"} for role in roles]
        try:
            return template.render(Chat(messages, add_generation_prompt=generation_prompt))
        except InvalidRequest:
            return ""

    closed, opened = rendered("user"), rendered("user", generation_prompt=True)
    system = "said by system" in rendered("system", "user")
    return types.ChatInfo(
        template_fingerprint=fingerprints.of_bytes(text.templates["default"].encode()),
        supported_roles=["system", "user", "assistant"] if system else ["user", "assistant"],
        system_message_policy="optional" if system else "unsupported",
        beginning_of_sequence=rules.template_tokens.get("bos_token"),
        generation_prompt=opened.removeprefix(closed) if opened.startswith(closed) else None,
        end_of_turn_tokens=[vocabulary.text_of(i) for i in rules.eos_ids if vocabulary.is_real(i)],
        conversation_end_token=rules.template_tokens.get("eos_token"),
        thinking_mode="enable_thinking" in text.templates["default"],
        assistant_prefill_supported=bool(rendered("user", "assistant", generation_prompt=None)),
    )
