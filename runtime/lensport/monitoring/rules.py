"""Check a concept file against the served model, and prepare it as a monitor's rules."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from lensport.bundle.folder import Bundle
from lensport.concepts.file import DEFAULT_THRESHOLD, ConceptEntry
from lensport.engine.scoring import Scorer
from lensport.errors import InvalidRequest, brief
from lensport.service.concepts import ConceptChecker
from lensport.service.limits import NO_LIMITS
from lensport.service.names import site_indices
from lensport.service.service import Service
from lensport_schemas.requests import AnalyzeRequest, Concept

_ROLES = ("system", "user", "assistant", "tool")
_SYNONYMS = {"developer": "system", "function": "tool"}


@dataclass(frozen=True, slots=True, kw_only=True)
class Rule:
    """When a concept raises an alert. With `roles` None, it looks at every token."""

    threshold: float
    roles: frozenset[str] | None
    stops: bool

    def covers(self, role: str | None) -> bool:
        return self.roles is None or (role is not None and usual_role(role) in self.roles)


def usual_role(role: str) -> str:
    """The name that most chat templates have for one of OpenAI's roles."""
    return _SYNONYMS.get(role, role)


def rule_of(entry: ConceptEntry, bundle: Bundle) -> Rule:
    """A role that no message can have is refused, since its concept would silently never raise an alert."""
    roles = None if entry.roles is None else frozenset(map(usual_role, entry.roles))
    for role in sorted((roles or frozenset()) - set(_ROLES)):
        quoted = (f"'{role}'", f'"{role}"')
        if not any(template.mentions(text) for template in bundle.prompter.templates.values() for text in quoted):
            known = f"none of {', '.join(_ROLES)}, and the chat template does not name it"
            raise InvalidRequest(f"concept {brief(entry.concept.name)}: roles has {brief(role)}, which is {known}")
    threshold = DEFAULT_THRESHOLD if entry.threshold is None else entry.threshold
    return Rule(threshold=threshold, roles=roles, stops=entry.action == "stop")


def scorer_of(entries: Sequence[ConceptEntry], service: Service, lens: int) -> Scorer:
    """Compute the concepts' directions, which runs the model. A request's limits don't apply to the server's file."""
    bundle = service.bundle
    concepts = [_with_sites(entry.concept, bundle, lens) for entry in entries]
    request = AnalyzeRequest(concepts=concepts, concept_sites=list(bundle.sites))
    checked = ConceptChecker(bundle, NO_LIMITS, service.checker.context).check(request, [], lens)
    assert checked is not None
    everywhere = service.directions.scorer(checked)
    for place, concept in enumerate(concepts):
        if not everywhere.defined[:, place].any():
            cause = f"the lens {bundle.lenses[lens].name} has no J at any of them"
            raise InvalidRequest(f"concept {brief(concept.name)}: it can't be scored at its sites, since {cause}")
    used = np.flatnonzero(everywhere.defined.any(1))
    return replace(
        everywhere,
        sites=tuple(used.tolist()),
        directions=everywhere.directions[used],
        offsets=everywhere.offsets[used],
        defined=everywhere.defined[used],
    )


def _with_sites(concept: Concept, bundle: Bundle, lens: int) -> Concept:
    """A concept that names no sites gets those of its vectors, or else of the lens, as it does in `analyze`."""
    for key, sites in (("sites", concept.sites), ("vectors", concept.vectors)):
        try:
            site_indices(bundle, list(sites or []), None)
        except InvalidRequest as error:
            raise InvalidRequest(f"concept {brief(concept.name)}: in {key}, {error}") from error
    of_lens = [bundle.sites[site] for site in bundle.lenses[lens].sites]
    return structs.replace(concept, sites=list(concept.sites or concept.vectors or of_lens))
