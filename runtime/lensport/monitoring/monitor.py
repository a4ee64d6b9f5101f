"""The monitor, which turns the engine's scores into alerts.

The engine gives out a token only together with the scores at that token's own position. So a reader that asks its
`Watch` first can always stop before a flagged token is sent.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lensport.concepts.file import ConceptEntry
from lensport.engine.request import EngineRequest, RequestOutput
from lensport.monitoring.alerts import Alert, AlertHistory
from lensport.monitoring.prefixes import ScoredPrefixes
from lensport.monitoring.rules import rule_of, scorer_of
from lensport.service.service import Service

# Position 0 is an attention sink. Its scores mean nothing, and an audit sets its thresholds without them.
_FIRST_POSITION = 1


class Monitor:
    """A concept file, ready to be scored on every request. Making one runs the model."""

    def __init__(
        self, service: Service, entries: Sequence[ConceptEntry], *, lens: int, keep: int, prefix_cache: bool
    ) -> None:
        self.bundle = bundle = service.bundle
        self.rules = {entry.concept.name: rule_of(entry, bundle) for entry in entries}
        self.scorer = scorer_of(entries, service, lens)
        self.prefixes = ScoredPrefixes() if prefix_cache else None
        terms = {entry.concept.name: entry.concept.terms or [] for entry in entries}
        self.history = AlertHistory(bundle.prompter.vocabulary, terms, bundle.lenses[lens].name, keep)
        self._names = list(self.rules)
        self._thresholds = np.array([rule.threshold for rule in self.rules.values()])

    def alerts_in(self, output: RequestOutput) -> list[Alert]:
        """One alert for each token and concept that reaches its threshold at any site, whatever the token's role."""
        if output.scores is None:
            return []
        alerts = []
        for row, concept in np.argwhere((output.scores >= self._thresholds).any(1)).tolist():
            position = int(output.read[row])
            by_site = output.scores[row, :, concept]
            best = int(np.nanargmax(by_site))
            token = self.bundle.prompter.vocabulary.text_of(output.token_ids[position - output.first])
            site = self.bundle.sites[self.scorer.sites[best]]
            # Through `str`, a float32 keeps only the digits that it has.
            alerts.append(Alert(self._names[concept], position, token, site, float(str(by_site[best]))))
        return alerts


class Watch:
    """The monitor's view of one sequence. The engine must run `request`, which has the scoring added.

    `roles` has the role of each token of the prompt, or None for a template's own text.
    """

    def __init__(self, monitor: Monitor, request: EngineRequest, roles: Sequence[str | None]) -> None:
        self._monitor = monitor
        self._roles = roles
        known, self._recalled = (
            monitor.prefixes.recall(request.cache_salt, request.token_ids) if monitor.prefixes else (0, [])
        )
        unknown = np.arange(max(known, _FIRST_POSITION), len(request.token_ids) + request.max_new_tokens)
        self.request = replace(request, scorer=monitor.scorer, read_positions=unknown)
        self.stopped_by: Alert | None = None
        self._token_ids: list[int] = []
        self._in_any_role: list[Alert] = []
        self._raised: list[Alert] = []

    def read(self, output: RequestOutput) -> list[Alert]:
        """The output's alerts. If one of them stops the answer, it becomes `stopped_by`, and no later token has any."""
        self._token_ids += output.token_ids
        found = []
        if output.first < len(self._roles):
            found = [alert for alert in self._recalled if output.first <= alert.position < len(self._token_ids)]
        found += self._monitor.alerts_in(output)
        self._in_any_role += found
        rules = self._monitor.rules
        alerts = [alert for alert in found if rules[alert.concept].covers(self._role_at(alert.position))]
        self.stopped_by = next((alert for alert in alerts if rules[alert.concept].stops), None)
        if self.stopped_by is not None:
            alerts = [alert for alert in alerts if alert.position <= self.stopped_by.position]
        self._raised += alerts
        self._monitor.history.count(alerts)
        return alerts

    def close(self) -> None:
        """Remember the sequence for its next turn, and keep it if it was flagged, however it ended."""
        monitor, prompt = self._monitor, self.request.token_ids
        if monitor.prefixes is not None and self._token_ids:
            monitor.prefixes.remember(self.request.cache_salt, self._token_ids, self._in_any_role)
        if self._raised:
            monitor.history.keep(prompt + self._token_ids[len(prompt) :], self._raised, self.stopped_by)

    def _role_at(self, position: int) -> str | None:
        """A generated token is the assistant's, except an EOS, which a scan too counts as the template's own text."""
        if position < len(self._roles):
            return self._roles[position]
        is_eos = self._token_ids[position] in self._monitor.bundle.manifest.lensport.text.eos_ids
        return None if is_eos else "assistant"
