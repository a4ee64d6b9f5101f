"""The routes that only describe the server. They need no token, and answer however busy the engine is."""

from dataclasses import fields

import falcon
import msgspec
from msgspec.structs import replace

from lensport.bundle.lenses import listed_lenses
from lensport.errors import Unavailable
from lensport.outputs.ndjson import encode
from lensport.server.admission import Admission
from lensport.server.openapi import openapi_document
from lensport.server.settings import Settings
from lensport.service.limits import Limits
from lensport.service.service import Service
from lensport.viewer import content_security_policy, modules, page
from lensport_schemas.manifest import Execution, Serving
from lensport_schemas.messages import PROTOCOL, Health
from lensport_schemas.routes import ANALYZE


class Status:
    """The resource for health, the manifest, the OpenAPI document and the viewer."""

    def __init__(self, service: Service, settings: Settings, admission: Admission, requires_auth: bool) -> None:
        self._service = service
        self._settings = settings
        self._admission = admission
        self._requires_auth = requires_auth
        bundle = service.bundle
        names = [*(limit.name for limit in fields(Limits)), "max_choices", "max_logprobs", "keep_alerts"]
        limits = {name: getattr(settings, name) for name in names}
        serving = Serving(
            digest=bundle.digest,
            provider=service.verified.provider.execution_provider,
            path=service.backend.path,
            limits=limits | {"max_context": service.checker.context},
        )
        build = replace(bundle.manifest.lensport, serving=serving, lenses=listed_lenses(bundle.manifest))
        self._manifest = replace(bundle.manifest, lensport=build)

    def on_get_health(self, _request: falcon.Request, response: falcon.Response) -> None:
        if self._admission.closed:
            raise Unavailable("the server is shutting down")
        self._service.engine.require_alive()
        response.data = encode(Health("ok", PROTOCOL, self._manifest.model.revision))

    def on_get_manifest(self, request: falcon.Request, response: falcon.Response) -> None:
        url = self._settings.public_url or f"{request.scheme}://{request.netloc}{request.root_path}"
        execution = Execution(
            mode="remote_http",
            protocol=PROTOCOL,
            entrypoint=ANALYZE,
            public_runtime_url=url.rstrip("/"),
            requires_auth=self._requires_auth,
        )
        response.data = encode(replace(self._manifest, execution=execution))

    def on_get_openapi(self, _request: falcon.Request, response: falcon.Response) -> None:
        response.data = msgspec.json.encode(openapi_document())

    def on_get_viewer(self, _request: falcon.Request, response: falcon.Response) -> None:
        response.content_type = falcon.MEDIA_HTML
        response.set_header("Content-Security-Policy", content_security_policy())
        response.text = page()

    def on_get_module(self, _request: falcon.Request, response: falcon.Response, name: str) -> None:
        if name not in modules():
            raise falcon.HTTPNotFound
        response.content_type, response.text = "text/javascript; charset=utf-8", modules()[name]
        response.cache_control = ["no-cache"]

    on_head_health = on_get_health
