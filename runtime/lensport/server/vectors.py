"""`POST /v1/lens/activations`, `/decompose`, `/attribute` and `/direction`. Each holds a permit while it works."""

import falcon
import msgspec

from lensport.outputs.ndjson import encode
from lensport.outputs.tensors import encode_vectors
from lensport.server.access import Access
from lensport.server.admission import Admission, Permits
from lensport.server.bodies import BodyReader, reader_left_of
from lensport.service.attribution import AttributionService
from lensport.service.service import Service
from lensport.service.vectors import VectorService

SAFETENSORS = "application/octet-stream"


class VectorRoutes:
    """The resource for the routes whose answers are not streamed."""

    def __init__(self, service: Service, access: Access, admission: Admission, bodies: BodyReader) -> None:
        self._service = service
        self._vectors = VectorService(service)
        self._attributions = AttributionService(service)
        self._access = access
        self._admission = admission
        self._bodies = bodies

    def on_post_activations(self, request: falcon.Request, response: falcon.Response) -> None:
        with self._admit(request) as permits:
            prepared = self._bodies.process(request, self._service.checker.prepare_activations, admitted=True)
            permits.grow_to(prepared.request.slots)
            response.data = encode_vectors(self._vectors.activations(prepared, reader_left_of(request)))
            response.content_type = SAFETENSORS

    def on_post_decompose(self, request: falcon.Request, response: falcon.Response) -> None:
        with self._admit(request) as permits:
            prepared = self._bodies.process(request, self._vectors.prepare_decomposition, admitted=True)
            permits.grow_to(prepared.activations.request.slots)
            response.data = encode(self._vectors.decomposition(prepared, reader_left_of(request)))

    def on_post_attribute(self, request: falcon.Request, response: falcon.Response) -> None:
        with self._admit(request):
            prepared = self._bodies.process(request, self._attributions.prepare, admitted=True)
            # An answer may hold a million numbers, and the `json` module would keep the engine waiting for them.
            response.data = msgspec.json.encode(self._attributions.attribution(prepared, reader_left_of(request)))

    def on_post_direction(self, request: falcon.Request, response: falcon.Response) -> None:
        with self._admit(request):
            response.data = encode(self._bodies.process(request, self._vectors.direction, admitted=True))

    def _admit(self, request: falcon.Request) -> Permits:
        self._access.check(request)
        self._service.engine.require_alive()
        return self._admission.acquire()
