"""All of a bundle's checks, in order. A failed one raises, so `validation.json` only ever says `pass`."""

import msgspec
import torch

from lensport.backend.backend import BackendOptions
from lensport.backend.providers.cpu import CpuProvider
from lensport.backend.providers.provider import onnx_runtime
from lensport.bundle import layout
from lensport.bundle.folder import Bundle
from lensport.engine.runner import ModelRunner
from lensport.errors import LensportError
from lensport.progress import stage_notes
from lensport.service.replay import replay
from lensport_exporter import atomic
from lensport_exporter.layers.experts import Experts
from lensport_exporter.layers.linear import Linear
from lensport_exporter.layers.quantization import Storage
from lensport_exporter.lenses.transports import JacobianLens
from lensport_exporter.model.loaded import LoadedModel
from lensport_exporter.validation import text
from lensport_exporter.validation.check import check
from lensport_exporter.validation.emulation import EmulatedCuda, EmulatedWebGpu
from lensport_exporter.validation.fixture import with_fixture
from lensport_exporter.validation.golden import golden_cases
from lensport_exporter.validation.gradient import finite_difference
from lensport_exporter.validation.noise import Noise, measure_noise
from lensport_exporter.validation.parity import decoder_parity, logit_parity, other_decoder_parity, run_probe
from lensport_exporter.validation.reference import lens_logits, run_reference
from lensport_exporter.validation.shift import quantization_shift
from lensport_schemas.reports import Check, Golden, GoldenCase, Validation

REPLAY_SLOTS = 3


class Validator:
    """Checks a bundle against PyTorch.

    What does not depend on the lens is computed once, and serves the checks both before and after a fit.
    """

    def __init__(self, loaded: LoadedModel, storage: Storage) -> None:
        self._loaded, self._dtype, self._quantize = loaded, storage.dtype, storage.quantize
        self.reference = run_reference(loaded, storage)
        self._gradient = finite_difference(loaded.structure, self.reference.token_ids)

    @torch.no_grad()
    def validate(self, bundle: Bundle, lens: JacobianLens) -> Validation:
        """Run every check, and write the report and the golden values into the bundle's folder."""
        loaded, reference, stage = self._loaded, self.reference, stage_notes("Validating")
        checks = [text.tokenizer_parity(loaded, bundle.prompter), text.chat_parity(loaded, bundle.prompter)]
        checks += loaded.checks
        expected = lens_logits(loaded.structure, lens, reference.residuals[:, reference.positions])
        noise = measure_noise(loaded, lens, reference, expected)
        stage("computing the golden values")
        golden = Golden(
            dtype=self._dtype,
            tolerance=noise.stored.logits,
            rms_tolerance=noise.stored.rms,
            cases=golden_cases(loaded, reference, expected),
        )
        (bundle.folder / layout.GOLDEN).parent.mkdir(exist_ok=True)
        golden = with_fixture(golden, bundle, loaded, lens, reference)
        (bundle.folder / layout.GOLDEN).write_bytes(msgspec.json.encode(golden) + b"\n")
        stage("running the CPU's graphs")
        checks += [*noise.checks, *self._cpu_checks(bundle, lens, noise), self._gradient]
        if bundle.manifest.lensport.fused and self._dtype != "float32":
            stage("running the GPU's graphs on the CPU")
            checks += self._gpu_checks(bundle, lens, noise)
        limitations = [*self._limitations(bundle, lens), *noise.limitations]
        if self._quantize:
            stage("comparing with the unquantized model")
            shift, sentence = quantization_shift(loaded, lens, reference)
            checks.append(shift)
            limitations.append(sentence)
        report = Validation(
            status="pass",
            model_revision=loaded.source.revision,
            weights_fingerprint=loaded.source.weights_fingerprint,
            runtime_version=f"onnxruntime {onnx_runtime().__version__}",
            device="cpu",
            dtype=self._dtype,
            known_limitations=limitations,
            tests=checks,
        )
        atomic.write_json(bundle.folder / layout.VALIDATION, report)
        return report

    def _cpu_checks(self, bundle: Bundle, lens: JacobianLens, noise: Noise) -> list[Check]:
        """Check the decoder that a CPU serves with, and the portable one if that is another."""
        reference, provider = self.reference, CpuProvider(bundle, validation_options())
        size = (REPLAY_SLOTS, len(reference.token_ids))
        runner = ModelRunner(provider.portable(*size), bundle)
        # Besides float16's, the portable decoder rounds only the inputs of 8-bit experts, which have no other kernel.
        rounds = self._dtype == "float16" or (self._quantize == "int8" and self._loaded.structure.experts)
        exact, checks = noise.stored if rounds else noise.exact, []
        if bundle.manifest.lensport.fused:
            checks.append(other_decoder_parity("portable_parity", runner, lens, reference, exact.residuals))
            checks.append(replay_check("portable_replay", runner, bundle, bundle.golden.cases[:1]))
            del runner
            runner = ModelRunner(provider.fused(*size), bundle)
            exact = noise.stored if self._quantize == "int8" else noise.exact
        runs = run_probe(runner, lens, reference)
        return [
            *decoder_parity(runs, lens, reference, exact.residuals),
            logit_parity(runs, provider.dense_readout(), self._loaded, lens, reference, exact.logits),
            replay_check("golden_replay", runner, bundle, bundle.golden.cases),
            *checks,
        ]

    def _gpu_checks(self, bundle: Bundle, lens: JacobianLens, noise: Noise) -> list[Check]:
        """Check CUDA's graphs, and WebGPU's if the bundle has those."""
        paths: dict[str, type[CpuProvider]] = {"gpu_graphs": EmulatedCuda}
        if bundle.manifest.lensport.webgpu_states:
            paths["webgpu_graphs"] = EmulatedWebGpu
        checks = []
        for name, emulated in paths.items():
            provider = emulated(bundle, validation_options())
            runner = ModelRunner(provider.fused(REPLAY_SLOTS, len(self.reference.token_ids)), bundle)
            checks.append(other_decoder_parity(f"{name}_parity", runner, lens, self.reference, noise.stored.residuals))
            checks.append(replay_check(f"{name}_replay", runner, bundle, bundle.golden.cases[:1]))
            del runner
        return checks

    def _limitations(self, bundle: Bundle, lens: JacobianLens) -> list[str]:
        structure, length = self._loaded.structure, len(self.reference.token_ids)
        found = [
            *self._loaded.notes,
            *structure.limitations,
            *text.tokenizer_limitations(self._loaded),
            *lens.origin.notes,
        ]
        for window in sorted(
            {layer.window for layer in structure.attention if layer.window and layer.window >= length}
        ):
            found.append(
                f"The window of {window} tokens was read from the model's mask; validation ran {length} tokens."
            )
        layers: list[Linear | Experts] = [*structure.experts.values()]
        layers += [layer for layer in structure.linears.values() if not layer.routes]
        if self._quantize and (floats := [layer for layer in layers if not layer.blocks(self.reference.storage)]):
            found.append(
                f"{len(floats)} of {len(layers)} layers are not quantized, since no kernel takes their widths."
            )
        if reason := bundle.manifest.lensport.unfused_reason:
            found.append(f"Only the slower, portable decoder serves this model: {reason}.")
        return found


def validation_options() -> BackendOptions:
    """Export holds the model too, so the runtime keeps no copy of a weight."""
    return BackendOptions(threads=torch.get_num_threads(), low_memory=True)


def replay_check(name: str, runner: ModelRunner, bundle: Bundle, cases: list[GoldenCase]) -> Check:
    results = [result for case in cases for result in replay(runner, bundle, case, REPLAY_SLOTS)]
    for result in results:
        if fault := result.fault(bundle.golden):
            raise LensportError(f"the export disagrees with PyTorch, so no bundle was kept: in {name}, {fault}")
    largest, rms = max(result.error for result in results), max(result.rms_error for result in results)
    return check(name, bundle.golden.tolerance, {"logit_error": largest}, rms_logit_error=rms)
