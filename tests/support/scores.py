"""Concepts' scores by their definition: whole covariance matrices in NumPy, over PyTorch's residuals.

Only the texts come from lensport.
"""

import re
from contextlib import ExitStack

import numpy as np
import torch

from lensport.concepts.background import ordinary_text
from lensport.concepts.phrases import CARRIERS, misspellings
from tests.support import tiny


class Definition:
    """Directions are `[sites, width]`. `every` keeps each so many positions of a text, as for a wide model."""

    def __init__(self, oracle, *, components=None, every=(1, 1)):
        self.oracle, self.tokenizer = oracle, oracle.tokenizer
        texts = [self._ordinary(text) for text in ordinary_text().strip().split("\n\n")]
        even, odd = (np.concatenate([rows[:: every[half]] for rows in texts[half::2]]) for half in (0, 1))
        self.counts = [sum(map(len, texts[half::2])) for half in (0, 1)]
        self.mean = np.concatenate([even, odd]).mean(0)
        self.spread = np.einsum("tsi,tsj->sij", odd - self.mean, odd - self.mean) / len(odd)
        covariance = np.array([np.cov(even[:, site].T, bias=True) for site in range(even.shape[1])])
        values, vectors = np.linalg.eigh(covariance)
        ridge = 0.1 * values.mean(1)[:, None, None] * np.eye(tiny.WIDTH)
        values[:, : tiny.WIDTH - (components or tiny.WIDTH)] = 0
        self.whitening = np.einsum("sik,sk,sjk->sij", vectors, values, vectors) + ridge

    def residuals(self, ids, edit=lambda block, h: h):
        """`[positions, sites, width]`"""
        return torch.stack(self.oracle.residuals(ids, edit), 1).double().numpy()

    def scores(self, residuals, *directions):
        """`[positions, sites]`: the best of the directions' scores."""
        deviations = [np.sqrt(np.einsum("si,sij,sj->s", u, self.spread, u)) for u in directions]
        products = [np.einsum("tsi,si->ts", residuals - self.mean, u) for u in directions]
        return np.max(np.array(products) / np.array(deviations)[:, None], 0)

    def token(self, text):
        """The gain comes from the model's own norm, which gives it, but for the signs, for a row of large signs."""
        (token_id,), model = self._phrase_ids(text), self.oracle.model
        norm = next(m for name, m in model.named_modules() if re.fullmatch(r"\w+\.(norm|ln_f)", name))
        signs = torch.tensor([1.0, -1.0]).repeat(tiny.WIDTH // 2)
        gain = (norm(1e6 * signs) - norm(0 * signs)) * signs
        head = model.get_output_embeddings().weight[: self.oracle.real]
        row = gain * (head[token_id] - head.mean(0))
        row = row - row.mean() if isinstance(norm, torch.nn.LayerNorm) else row
        return np.array([(self.oracle.lens[f"transport.{site:04d}"].T @ row).numpy() for site in range(tiny.DEPTH)])

    def phrase(self, text):
        ids = self._phrase_ids(text)
        misspelt = [self._phrase_ids(each) for each in misspellings(text, 32)]
        template = (self._in_carriers([ids] * 8).mean(0) + 2 * self._in_carriers(misspelt).mean(0)) / 3
        endings = self._endings(ids)
        slips = [misspellings(self.tokenizer.decode(each).strip(), 32) for each in endings[:16]]
        slipped = [self._phrase_ids(own[16 + number]) for number, own in enumerate(slips)]
        starts = ([ids[:length] for length in range(1, len(ids))] * 8)[:8]
        others = self._in_carriers(endings + endings[:8] + slipped + starts + [ids[-1:]] * 8)
        avoided = 10 * np.einsum("nsi,nsj->sij", others, others) / len(others)
        return np.linalg.solve(self.whitening + avoided, template[..., None])[..., 0]

    def passages(self, texts):
        template = np.mean([self.residuals(self.tokenizer.encode(text))[-1] for text in texts], 0)
        return np.linalg.solve(self.whitening, (template - self.mean)[..., None])[..., 0]

    def _endings(self, ids):
        start = [*self.tokenizer.encode(CARRIERS[0][0]), *ids[:-1]]
        logits = self.oracle.decode(self.oracle.residuals(start)[-1][-1:])[0]
        own, found = self.tokenizer.decode(ids[-1]).strip().lower(), []
        for token_id in logits.argsort(descending=True).tolist():
            text = self.tokenizer.decode(token_id, skip_special_tokens=True).strip().lower()
            if any(map(str.isalnum, text)) and not text.startswith(own) and not own.startswith(text):
                found.append([*ids[:-1], token_id])
            if len(found) == 24:
                break
        return found

    def _in_carriers(self, phrases):
        carriers = [CARRIERS[(first + step) % 8] for first in range(len(phrases)) for step in range(8)]
        texts = [
            [*self.tokenizer.encode(before), *ids, *self._after_a_word(after)]
            for ids, (before, after) in zip(phrases, carriers, strict=False)
        ]
        return np.array([rows[-1] for rows in self._batch(texts)]) - self.mean

    def _batch(self, texts):
        """The texts are padded at their ends, which no earlier token sees."""
        found, longest = [], max(map(len, texts))
        with ExitStack() as stack:
            for block in self.oracle.blocks:
                stack.enter_context(block.register_forward_hook(lambda _block, _args, output: found.append(output)))
            self.oracle.model.base_model(torch.tensor([ids + [2] * (longest - len(ids)) for ids in texts]))
        return [rows[: len(ids)] for rows, ids in zip(torch.stack(found, 2).double().numpy(), texts, strict=True)]

    def _phrase_ids(self, text):
        return self._after_a_word(f" {text}")

    def _after_a_word(self, text):
        word, whole = (self.tokenizer.encode(each, add_special_tokens=False) for each in ("a.", f"a.{text}"))
        return whole[len(word) :]

    def _ordinary(self, text):
        ids, first = self.tokenizer.encode(text), 4
        if text.startswith("User: ") and self.tokenizer.chat_template:
            turns = re.findall(r"(?sm)^(User|Assistant): (.*?)(?=\n(?:User|Assistant): |\Z)", text)
            chat = [{"role": role.lower(), "content": content} for role, content in turns]
            rendered = self.tokenizer.apply_chat_template(chat, tokenize=False)
            encoded = self.tokenizer(rendered, add_special_tokens=False, return_offsets_mapping=True)
            ids, first = encoded.input_ids, max(4, encoded.char_to_token(rendered.index(turns[0][1])))
        return self.residuals(ids[: tiny.CONTEXT])[first:]
