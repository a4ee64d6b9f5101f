"""All of a bundle's checks, in order. A failed one raises, so `validation.json` only ever says `pass`."""

import msgspec
import torch

from lensport.backend.loading import load_graphs
from lensport.bundle import layout
from lensport.bundle.folder import Bundle
from lensport.engine.engine import Engine
from lensport.service.replay import replay
from lensport_exporter import atomic
from lensport_exporter.lenses.transports import JacobianLens
from lensport_exporter.model.loaded import LoadedModel
from lensport_exporter.validation import text
from lensport_exporter.validation.check import check
from lensport_exporter.validation.golden import golden_cases
from lensport_exporter.validation.gradient import finite_difference
from lensport_exporter.validation.parity import measure_parity
from lensport_exporter.validation.reference import run_reference
from lensport_schemas.recipe import Precision
from lensport_schemas.reports import Golden, Validation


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
        graphs = load_graphs(bundle, "cpu", threads=torch.get_num_threads())
        parity = measure_parity(graphs, loaded, lens, reference)
        golden = Golden(dtype=self._dtype, tolerance=parity.tolerance, cases=golden_cases(loaded, lens, reference))
        engine = Engine(bundle, graphs)
        try:
            # One at a time: which steps share a batch depends on timing, and would show in the last digits.
            error = max(result.error for case in golden.cases for result in replay(engine, [case], together=False))
        finally:
            engine.close()
        report = Validation(
            status="pass",
            model_revision=loaded.source.revision,
            weights_fingerprint=loaded.source.weights_fingerprint,
            runtime_version=f"onnxruntime {graphs.device.ort.__version__}",
            device="cpu",
            dtype=self._dtype,
            known_limitations=self._limitations(lens),
            tests=[
                *checks,
                *parity.checks,
                self._gradient,
                check("golden_replay", parity.tolerance, {"logit_error": error}),
            ],
        )
        (bundle.folder / layout.GOLDEN).parent.mkdir(exist_ok=True)
        (bundle.folder / layout.GOLDEN).write_bytes(msgspec.json.encode(golden) + b"\n")
        atomic.write_json(bundle.folder / layout.VALIDATION, report)
        return report

    def _limitations(self, lens: JacobianLens) -> list[str]:
        structure, length = self._loaded.structure, len(self.reference.token_ids)
        found = [*structure.limitations, *text.tokenizer_limitations(self._loaded), *lens.origin.notes]
        for window in sorted(
            {layer.window for layer in structure.attention if layer.window and layer.window >= length}
        ):
            found.append(
                f"The window of {window} tokens was read from the model's mask; validation ran {length} tokens."
            )
        return found
