"""The names of a bundle's files, and of the tensors that the runtime reads from them."""

MANIFEST = "lens-manifest.json"
DIGEST = "lens-manifest.sha256"

DECODER = "decoder.onnx"
READOUT = "readout.onnx"
SCREEN = "screen.onnx"
NORMALIZING_SCREEN = "screen-normalizing.onnx"
RESIZE = "resize.onnx"
SCORES = "scores.onnx"
PROJECTION = "projection.onnx"
HALF_READOUT = HALF_SCREEN, HALF_PRECISE, SAMPLER = "half-screen.onnx", "half-precise.onnx", "sampler.onnx"
WEBGPU_DECODERS = WEBGPU_PLAIN, WEBGPU_EDITING = "webgpu-plain.onnx", "webgpu-editing.onnx"
WEBGPU_READOUT = "webgpu-readout.onnx"
WEBGPU_RESIZE = "webgpu-resize.onnx"

DECODER_WEIGHTS = "decoder.safetensors"
EMBEDDINGS = "embeddings.safetensors"
SCREEN_WEIGHTS = "screen.safetensors"
TRANSPORTS = "transports.safetensors"

TOKENIZER = "tokenizer.json"
# By transformers' names for them.
CHAT_TEMPLATES = {"default": "chat_template.jinja", "tool_use": "chat_template.tool_use.jinja"}

FIT_REPORT = "fit-report.json"
FIT_PROMPTS = "fit-prompts.jsonl"
VALIDATION = "validation.json"
GOLDEN = "fixtures/golden.json"
GOLDEN_TENSORS = "fixtures/golden.safetensors"
MODEL_CARD = "README.md"

REQUIRED = (DECODER, READOUT, RESIZE, DECODER_WEIGHTS, EMBEDDINGS, TRANSPORTS, TOKENIZER, GOLDEN)

EXPERTS_PREFIX = "experts."
EMBEDDING_KEY = "embedding"
UNEMBEDDING_MEAN_KEY = "unembedding.mean"
TARGET_MEAN_KEY = "mean.target"

# Tokens that share one scale in the screen. It is part of the bundle format.
SCREEN_GROUP = 32


def decoder_weights(shard: int) -> str:
    return f"decoder-{shard:03d}.safetensors" if shard else DECODER_WEIGHTS


def lens_folder(number: int) -> str:
    """Of every lens but the first, number 0, whose files lie at the top."""
    return f"lenses/{number:03d}"


def fused_decoder(dtype: str) -> str:
    """`dtype` is that of its products."""
    return f"fused-editing.{dtype}.onnx"


def unpadded_key(key: str) -> str:
    """A graph's name for the real tokens' rows of a matrix that is stored with rows of zeros after them."""
    return f"{key}.unpadded"


def transport_key(site: int) -> str:
    """Numbered by index in the lens's own blocks, which is the block's only when every block is a site."""
    return f"transport.{site:04d}"


def source_mean_key(site: int) -> str:
    return f"mean.source.{site:04d}"


def digest_line(fingerprint: str) -> bytes:
    """The digest file's content, as `sha256sum` writes it."""
    return f"{fingerprint.removeprefix('sha256:')}  {MANIFEST}\n".encode()
