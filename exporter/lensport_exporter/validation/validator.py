"""All of a bundle's checks, in order. A failed one raises, so `validation.json` only ever says `pass`."""

import msgspec
import torch

from lensport.backend.device import Device
from lensport.backend.loading import Loader, open_device
from lensport.bundle import layout
from lensport.bundle.folder import Bundle
from lensport.engine.runner import ModelRunner
from lensport.errors import LensportError
from lensport.service.replay import replay
from lensport_exporter import atomic
from lensport_exporter.lenses.transports import JacobianLens
from lensport_exporter.model.loaded import LoadedModel
from lensport_exporter.validation import text
from lensport_exporter.validation.check import check
from lensport_exporter.validation.emulation import EmulatingLoader
from lensport_exporter.validation.fixture import with_fixture
from lensport_exporter.validation.golden import golden_cases
from lensport_exporter.validation.gradient import finite_difference
from lensport_exporter.validation.noise import Noise, measure_noise
from lensport_exporter.validation.parity import decoder_parity, logit_parity, other_decoder_parity
from lensport_exporter.validation.reference import run_reference
from lensport_schemas.recipe import Precision
from lensport_schemas.reports import Check, Golden, GoldenCase, Validation

_SLOTS = 3


class Validator:
    """What does not depend on the lens is computed once, and serves both before and after a fit."""

    def __init__(self, loaded: LoadedModel, dtype: Precision) -> None:
        self._loaded, self._dtype = loaded, dtype
        self.reference = run_reference(loaded, dtype)
        self._gradient = finite_difference(loaded.structure, self.reference.token_ids)

    @torch.no_grad()
    def validate(self, bundle: Bundle, lens: JacobianLens) -> Validation:
        """Also writes the report and the golden values into the bundle's folder."""
        loaded, reference = self._loaded, self.reference
        checks = [text.tokenizer_parity(loaded, bundle.prompter), text.chat_parity(loaded, bundle.prompter)]
        noise = measure_noise(loaded, lens, reference, self._dtype)
        golden = Golden(
            dtype=self._dtype,
            tolerance=noise.stored.logits,
            rms_tolerance=noise.stored.rms,
            cases=golden_cases(loaded, lens, reference),
        )
        (bundle.folder / layout.GOLDEN).parent.mkdir(exist_ok=True)
        golden = with_fixture(golden, bundle, loaded, lens, reference)
        (bundle.folder / layout.GOLDEN).write_bytes(msgspec.json.encode(golden) + b"\n")
        device = open_device(bundle, "cpu", threads=torch.get_num_threads())
        checks += [*noise.checks, *self._cpu_checks(bundle, device, lens, noise), self._gradient]
        if bundle.manifest.lensport.fused and self._dtype != "float32":
            checks += self._gpu_checks(bundle, device, lens, noise)
        report = Validation(
            status="pass",
            model_revision=loaded.source.revision,
            weights_fingerprint=loaded.source.weights_fingerprint,
            runtime_version=f"onnxruntime {device.ort.__version__}",
            device="cpu",
            dtype=self._dtype,
            known_limitations=[*self._limitations(bundle, lens), *noise.limitations],
            tests=checks,
        )
        atomic.write_json(bundle.folder / layout.VALIDATION, report)
        return report

    def _cpu_checks(self, bundle: Bundle, device: Device, lens: JacobianLens, noise: Noise) -> list[Check]:
        """Of the decoder that a CPU serves with, and of the portable one if that is another."""
        reference, loader = self.reference, Loader(bundle, device, low_memory=True)
        size = (_SLOTS, len(reference.token_ids))
        portable = runner = ModelRunner(loader.portable(*size), bundle)
        # Only a float16 bundle's portable decoder computes in 16 bits.
        exact = noise.exact
        portable_tolerances = noise.stored if self._dtype == "float16" else exact
        checks = []
        if bundle.manifest.lensport.fused:
            checks.append(
                other_decoder_parity("portable_parity", portable, lens, reference, portable_tolerances.residuals)
            )
            checks.append(_replay_check("portable_replay", portable, bundle, bundle.golden.cases[:1]))
            runner = ModelRunner(loader.for_cpu(*size), bundle)
        else:
            exact = portable_tolerances
        return [
            *decoder_parity(runner, lens, reference, exact.residuals),
            logit_parity(runner, loader.dense_readout(), self._loaded, lens, reference, exact.logits),
            _replay_check("golden_replay", runner, bundle, bundle.golden.cases),
            *checks,
        ]

    def _gpu_checks(self, bundle: Bundle, device: Device, lens: JacobianLens, noise: Noise) -> list[Check]:
        runner = ModelRunner(EmulatingLoader(bundle, device).fused(_SLOTS, len(self.reference.token_ids)), bundle)
        return [
            other_decoder_parity("gpu_graphs_parity", runner, lens, self.reference, noise.stored.residuals),
            _replay_check("gpu_graphs_replay", runner, bundle, bundle.golden.cases[:1]),
        ]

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
        if reason := bundle.manifest.lensport.unfused_reason:
            found.append(f"Only the slower, portable decoder serves this model: {reason}.")
        return found


def _replay_check(name: str, runner: ModelRunner, bundle: Bundle, cases: list[GoldenCase]) -> Check:
    results = [result for case in cases for result in replay(runner, bundle, case, _SLOTS)]
    for result in results:
        if fault := result.fault(bundle.golden):
            raise LensportError(f"the export disagrees with PyTorch, so no bundle was kept: in {name}, {fault}")
    largest, rms = max(result.error for result in results), max(result.rms_error for result in results)
    return check(name, bundle.golden.tolerance, {"logit_error": largest}, rms_logit_error=rms)
