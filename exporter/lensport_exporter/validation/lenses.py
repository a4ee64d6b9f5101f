"""Check a further lens in the real runtime against `J h` from its stored matrices, without the PyTorch model."""

from dataclasses import replace

import numpy as np

from lensport.backend.activations import Column
from lensport.backend.providers.cpu import CpuProvider
from lensport.bundle.folder import Bundle
from lensport.engine.request import EngineRequest
from lensport.engine.runner import ModelRunner, run_alone
from lensport.engine.sequence import Chunk, Sequence
from lensport_exporter.lenses.formats import read_stored
from lensport_exporter.validation.check import check
from lensport_exporter.validation.validator import REPLAY_SLOTS, replay_check, validation_options
from lensport_schemas.reports import Check

_TOLERANCE = 1e-4
# A centred lens subtracts large means from each other, which loses digits.
_CENTERED_TOLERANCE = 1e-2


def further_lens_checks(bundle: Bundle, first: int) -> list[Check]:
    """Check the residuals by the golden replay, and then the projections of each lens from number `first` on."""
    case = bundle.golden.cases[0]
    provider = CpuProvider(bundle, validation_options())
    load = provider.portable if provider.why_not_fused() else provider.fused
    runner = ModelRunner(load(REPLAY_SLOTS, len(case.token_ids)), bundle)
    replay_check("golden_replay", runner, bundle, [case])
    request = EngineRequest(token_ids=case.token_ids, columns=(), keep_activations=True)
    return [_projection_check(runner, replace(request, lens=number)) for number in range(first, len(bundle.lenses))]


def _projection_check(runner: ModelRunner, request: EngineRequest) -> Check:
    bundle = runner.bundle
    lens = bundle.lenses[request.lens]
    columns = tuple(Column(site, through) for site in lens.sites[:-1] for through in (request.lens, None))
    sequence = Sequence(replace(request, columns=columns), slots=(0,))
    ((_, output),) = run_alone(runner, [Chunk(sequence, len(request.token_ids))])
    runner.backend.decoder.release(0)
    vectors = output.activations  # [tokens, columns, width]: each site's projection, and then its residual
    stored = read_stored(bundle.folder / lens.listed.artifact)
    errors = []
    assert vectors is not None
    for index, block in enumerate(lens.listed.blocks[:-1]):
        matrix, residuals = stored.transports[block].double().numpy(), vectors[:, 2 * index + 1]
        expected = residuals @ matrix.T
        if stored.target_mean is not None:
            expected += stored.target_mean.numpy() - matrix @ stored.source_means[block].numpy()
        errors.append(float(np.linalg.norm(vectors[:, 2 * index] - expected) / (np.linalg.norm(expected) + 1e-30)))
    tolerance = _TOLERANCE if stored.target_mean is None else _CENTERED_TOLERANCE
    return check(f"matrix_orientation ({lens.name})", tolerance, {"relative_error": float(np.max(errors))})
