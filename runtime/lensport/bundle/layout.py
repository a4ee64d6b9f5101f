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
ATTRIBUTION = "attribution.onnx"
HALF_READOUT = HALF_SCREEN, HALF_PRECISE, SAMPLER = "half-screen.onnx", "half-precise.onnx", "sampler.onnx"
WEBGPU_DECODERS = WEBGPU_PLAIN, WEBGPU_EDITING = "webgpu-plain.onnx", "webgpu-editing.onnx"
WEBGPU_READOUT = "webgpu-readout.onnx"
WEBGPU_RESIZE = "webgpu-resize.onnx"

DECODER_WEIGHTS = "decoder.safetensors"
EMBEDDINGS = "embeddings.safetensors"
SCREEN_WEIGHTS = "screen.safetensors"
TRANSPORTS = "transports.safetensors"

TOKENIZER = "tokenizer.json"
# The keys are transformers' names for the templates.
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
UNEMBEDDING_BIAS_KEY = "unembedding.bias"
TARGET_MEAN_KEY = "mean.target"

# This many tokens share one scale in the screen. The number is part of the bundle format.
SCREEN_GROUP = 32


def decoder_weights(shard: int) -> str:
    """Return the file name of one shard of the decoder's weights."""
    return f"decoder-{shard:03d}.safetensors" if shard else DECODER_WEIGHTS


def lens_folder(number: int) -> str:
    """Return the folder of a further lens. The files of the first lens, number 0, are at the bundle's top level."""
    return f"lenses/{number:03d}"


def fused_decoder(dtype: str) -> str:
    """Return the file name of the fused decoder whose products are in `dtype`."""
    return f"fused-editing.{dtype}.onnx"


def unpadded_key(key: str) -> str:
    """Return the graphs' name for the real tokens' rows of a matrix that is stored with rows of zeros after them."""
    return f"{key}.unpadded"


def transport_key(site: int) -> str:
    """Return the name of a J by its index among the lens's own sites, which need not be its block's number."""
    return f"transport.{site:04d}"


def source_mean_key(site: int) -> str:
    return f"mean.source.{site:04d}"


def digest_line(fingerprint: str) -> bytes:
    """Return the content of the digest file, in the form that `sha256sum` writes."""
    return f"{fingerprint.removeprefix('sha256:')}  {MANIFEST}\n".encode()
