"""Check a request's concepts, and start its job once their directions are ready."""

import json
import logging
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from lensport.bundle import fingerprints
from lensport.bundle.folder import Bundle
from lensport.concepts.directions import CheckedConcept, ConceptRequest, Directions
from lensport.concepts.phrases import CARRIERS, in_carriers, phrase_ids
from lensport.concepts.terms import PassagesTerm, PhraseTerm, Term, TokenTerm, VectorsTerm
from lensport.engine.engine import Engine
from lensport.engine.job import Job
from lensport.engine.request import EngineRequest
from lensport.errors import InvalidRequest, LensportError, brief, first_line
from lensport.service.interventions import checked_vectors
from lensport.service.limits import Limits, require_within
from lensport.service.names import require_real, site_indices
from lensport_schemas.requests import AnalyzeRequest, Concept, Vector

log = logging.getLogger("lensport")


class ConceptChecker:
    """Checks a request's concepts against the bundle and the limits. It only tokenizes, and never runs the model."""

    def __init__(self, bundle: Bundle, limits: Limits, context: int) -> None:
        self._bundle = bundle
        self._limits = limits
        self._context = context

    def check(self, request: AnalyzeRequest, sites: list[int], lens: int) -> ConceptRequest | None:
        """Return the checked concepts, or None if there is nothing to score. The request reads `sites`."""
        bundle = self._bundle
        concepts = request.concepts or []
        self._require_within_limits(concepts)
        if request.concept_sites is None:
            scored = sites or bundle.lenses[lens].sites
        else:
            scored = site_indices(bundle, request.concept_sites, None)
        checked = []
        passage_tokens = 0
        for concept in concepts:
            try:
                own = None if concept.sites is None else frozenset(site_indices(bundle, concept.sites, None))
                terms = self._terms(concept, lens, self._limits.max_passage_tokens - passage_tokens)
            except InvalidRequest as error:
                raise type(error)(f"concept {brief(concept.name)}: {error}") from error
            passage_tokens += sum(len(ids) for term in terms if isinstance(term, PassagesTerm) for ids in term.passages)
            checked.append(CheckedConcept(concept.name, terms, own))
        return ConceptRequest(tuple(checked), tuple(scored)) if checked and scored else None

    def _require_within_limits(self, concepts: Sequence[Concept]) -> None:
        limits = self._limits
        require_within(concepts, limits.max_concepts, "concepts", "max_concepts")
        terms = [term for concept in concepts for term in concept.terms or []]
        require_within(terms, limits.max_terms, "the concepts' list of terms", "max_terms")
        vectors = [site for concept in concepts for site in concept.vectors or {}]
        require_within(vectors, limits.max_vectors, "the concepts' list of vectors", "max_vectors")
        for name, count in Counter(concept.name for concept in concepts).items():
            if count > 1:
                raise InvalidRequest(f"{count} concepts are named {brief(name)}; give each its own name")

    def _terms(self, concept: Concept, lens: int, passage_tokens: int) -> tuple[Term, ...]:
        """Return a concept's terms. `passage_tokens` is how many tokens the limit on passages still allows."""
        given = [key for key in ("terms", "passages", "vectors") if getattr(concept, key) is not None]
        if len(given) != 1:
            raise InvalidRequest(
                f"give exactly one of terms, passages and vectors, not {' and '.join(given) or 'none'}"
            )
        if concept.terms:
            return tuple(dict.fromkeys(self._term(text.strip(), lens) for text in concept.terms))
        if concept.passages:
            return (self._passages(concept.passages, passage_tokens),)
        if concept.vectors:
            return (self._vectors(concept.vectors),)
        raise InvalidRequest(f"{given[0]} is empty")

    def _term(self, text: str, lens: int) -> Term:
        """Return a term as one token if the vocabulary has it whole, and otherwise as a phrase."""
        prompter = self._bundle.prompter
        limit = self._limits.max_term_length
        if len(text) > limit:
            raise InvalidRequest(f"the term {brief(text)} is over the limit of {limit} characters (max_term_length)")
        token_ids = phrase_ids(prompter, text) if text else []
        if not token_ids:
            raise InvalidRequest("terms has a blank term")
        # Digits, and scripts that have no capitals, are often written with no space before them.
        if len(token_ids) > 1 and text.lower() == text.upper():
            whole = prompter.vocabulary.id_of(text.encode())
            token_ids = token_ids if whole is None else [whole]
        require_real(self._bundle, token_ids, f"the term {brief(text)}")
        if len(token_ids) == 1:
            return TokenTerm(token_ids[0], lens)
        if len(token_ids) + self._carrier_length > self._context:
            raise InvalidRequest(f"the term {brief(text)} is too long for a context of {self._context} (max_context)")
        return PhraseTerm(text)

    @cached_property
    def _carrier_length(self) -> int:
        """The tokens in the longest of the texts that a phrase is placed in."""
        return max(map(len, in_carriers(self._bundle.prompter, [[]] * len(CARRIERS))))

    def _passages(self, texts: list[str], tokens_left: int) -> PassagesTerm:
        passages = []
        for number, text in enumerate(texts):
            name = f"passages[{number}]"
            token_ids = self._bundle.prompter.prompt_ids(text, self._context)
            if len(token_ids) > self._context:
                raise InvalidRequest(f"{name} has more tokens than the context limit of {self._context} (max_context)")
            if len(token_ids) < 2:
                raise InvalidRequest(f"{name}, {brief(text)}, is too short: a passage needs two tokens or more")
            if (tokens_left := tokens_left - len(token_ids)) < 0:
                limit = self._limits.max_passage_tokens
                raise InvalidRequest(f"the passages are over the limit of {limit} tokens in all (max_passage_tokens)")
            require_real(self._bundle, set(token_ids), name)
            passages.append(token_ids)
        return PassagesTerm(fingerprints.of_bytes(json.dumps(passages).encode()), passages)

    def _vectors(self, by_site: dict[str, Vector]) -> VectorsTerm:
        sites = site_indices(self._bundle, list(by_site), None)
        vectors = checked_vectors(list(by_site.values()), self._bundle.width, "vectors")
        for site, vector in zip(by_site, vectors, strict=True):
            if not np.any(vector):
                raise InvalidRequest(f"vectors has only zeros for {site}, which is no direction")
        return VectorsTerm(fingerprints.of_bytes(vectors.data), tuple(sites), vectors)


def submit_scored(
    engine: Engine,
    directions: Directions,
    request: EngineRequest,
    concepts: ConceptRequest,
    reader_left: Callable[[], bool],
) -> Job:
    """Submit a request that scores concepts, and return its job at once.

    Directions that are not cached yet are computed on another thread, while the reader gets `meta` and heartbeats.
    """
    if (scorer := directions.cached_scorer(concepts)) is not None:
        return engine.submit(replace(request, scorer=scorer), reader_left)
    job = engine.job_for(request, reader_left)

    def start() -> None:
        try:
            job.request = replace(request, scorer=directions.scorer(concepts, lambda: job.abandoned))
            engine.start(job)
        except LensportError as error:
            job.end(error)
        except Exception as error:  # The reader must never be left waiting.
            log.exception("a concept's direction could not be computed")
            job.end(LensportError(f"a concept's direction could not be computed: {first_line(error)}"))

    threading.Thread(target=start, name="lensport-concepts", daemon=True).start()
    return job
