"""One choice of an answer. Its tokens pass the monitor, then the stop texts, and then the parser."""

import codecs
import math
from dataclasses import replace

from lensport.completions.parsing.parser import Content, ToolCall
from lensport.completions.plan import Delta, Plan, ScoredToken
from lensport.completions.text import Released, TextStream
from lensport.engine.logprobs import TokenLogprobs
from lensport.engine.request import RequestOutput
from lensport.monitoring.monitor import Monitor, Watch
from lensport.text.prompts import Prompter


class Choice:
    """Turns the engine's results for `request` into deltas. `generated` counts the answer's tokens."""

    def __init__(self, plan: Plan, index: int, prompter: Prompter, monitor: Monitor | None) -> None:
        self.index = index
        self.generated = 0
        self._plan = plan
        self._prompt = prompt = plan.prompt_of(index)
        self._prompter = prompter
        self._watch = None if monitor is None else Watch(monitor, prompt.request, prompt.roles)
        self.request = prompt.request if self._watch is None else self._watch.request
        self._text = TextStream(prompter.vocabulary, self.request.stop, prompt.hidden_ids)
        self._parser = prompt.new_parser()
        self._logprobs: dict[int, tuple[float, list[tuple[int, float]]]] = {}  # By position, until the token is sent.
        self._characters = 0
        self._drops_space = prompt.drops_space
        self._calls = 0

    def read(self, output: RequestOutput) -> Delta:
        """The delta has a finish reason if the choice ends here, whatever the engine may still generate."""
        delta = Delta(self.index)
        stopped_at = None
        if self._watch is not None:
            delta.alerts = self._watch.read(output)
            stopped_at = self._watch.stopped_by and self._watch.stopped_by.position
        if output.token_logprobs is not None:
            self._note(output.token_logprobs)
        prompt_length = len(self.request.token_ids)
        for position, token_id in enumerate(output.token_ids, output.first):
            if position == stopped_at:
                self._send(self._text.cut_off(), delta)
                return self._ended(delta, "content_filter")
            if position == prompt_length - 1 and self._prompt.echo is not None:
                self._echo(self._prompt.echo, delta)
            if position >= prompt_length:
                self.generated += 1
                self._send(self._text.add(position, token_id), delta)
        if self._plan.single_call and any(isinstance(part, ToolCall) for part in delta.parts):
            return self._ended(delta, "stop")
        self._calls += sum(isinstance(part, ToolCall) for part in delta.parts)
        return delta

    def finish(self, reason: str) -> Delta:
        """Give all that was held back, once the engine has finished."""
        delta = Delta(self.index)
        released, rest = self._text.finish()
        self._send(released, delta)
        delta.parts += self._parser.feed(rest)
        return self._ended(delta, reason)

    def close(self) -> None:
        if self._watch is not None:
            self._watch.close()

    def _ended(self, delta: Delta, reason: str) -> Delta:
        # An agent must not be handed the call in which the monitor has stopped the model, even if it would parse.
        withholds_call = reason == "content_filter" and self._parser.within_call
        parts = delta.parts + ([] if withholds_call else self._parser.finish())
        calls = [place for place, part in enumerate(parts) if isinstance(part, ToolCall)]
        if self._plan.single_call and calls:
            parts = parts[: calls[0] + 1]
        has_calls = bool(calls or self._calls)
        return replace(delta, parts=parts, finish_reason="tool_calls" if has_calls and reason == "stop" else reason)

    def _note(self, found: TokenLogprobs) -> None:
        rows = zip(found.chosen.tolist(), found.top_ids.tolist(), found.top.tolist(), strict=True)
        for position, (logprob, top_ids, top) in enumerate(rows, found.first):
            # A vocabulary with fewer tokens than were asked for fills the rest with minus infinity.
            self._logprobs[position] = logprob, [each for each in zip(top_ids, top, strict=True) if each[1] > -math.inf]

    def _send(self, released: list[Released], delta: Delta) -> None:
        for token in released:
            text = token.text
            if text and self._drops_space:
                text = text.removeprefix(" ")
                self._drops_space = False
            # A text completion lists its EOS, since lm-evaluation-harness always leaves out the last entry.
            is_listed = not (self._plan.is_chat and token.id in self._prompter.rules.eos_ids)
            if self._plan.has_logprobs and is_listed:
                delta.logprobs.append(ScoredToken(token.id, *self._logprobs.pop(token.position), self._characters))
            self._characters += len(text)
            delta.parts += self._parser.feed(text)

    def _echo(self, text: str, delta: Delta) -> None:
        """The prompt is repeated only once the monitor has seen all of it."""
        delta.parts.append(Content(text))
        self._characters = len(text)
        if not self._plan.has_logprobs:
            return
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        offset = 0
        for position, token_id in enumerate(self.request.token_ids):
            logprob, top = self._logprobs.pop(position) if position else (None, [])
            delta.logprobs.append(ScoredToken(token_id, logprob, top, offset))
            # The tokenizer may have added a BOS or a space, which the text does not have.
            own = decoder.decode(self._prompter.vocabulary.bytes_of(token_id))
            offset += next((len(each) for each in (own, own.removeprefix(" ")) if text.startswith(each, offset)), 0)
