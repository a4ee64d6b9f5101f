"""Text that is far too long is not tokenized whole."""

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import lensport
from lensport.bundle.folder import open_bundle
from lensport.service.limits import Limits
from lensport.service.requests import RequestChecker
from lensport.text.prompts import Prompter

CONTEXT, LONGEST = 100, 64


@pytest.fixture
def checker(bundle):
    """Its tokenizer has long runs of spaces as tokens, as those for code do, and records how much it is given."""
    runs = ["Ġ" * 2**power for power in range(7)]
    pieces = dict.fromkeys([*sorted(pre_tokenizers.ByteLevel.alphabet()), *runs])
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [(run, run) for run in runs[:-1]]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    opened = open_bundle(bundle)
    vars(opened)["prompter"] = prompter = Prompter(tokenizer.to_str(), {}, opened.manifest.lensport.text)
    checker, encode = RequestChecker(opened, Limits(), CONTEXT), prompter.vocabulary.encode
    checker.prompter, checker.given = prompter, []
    prompter.vocabulary.encode = lambda text, **options: checker.given.append(len(text)) or encode(text, **options)
    return checker


@pytest.mark.parametrize("field", ["text", "prompt"])
def test_text_that_cannot_fit_is_refused_unread_and_all_that_can_is_taken(field, checker):
    with pytest.raises(lensport.LensportError, match="max_context"):
        checker.tokenize({field: " " * (CONTEXT * LONGEST + 1)})
    assert checker.given == []
    assert len(checker.tokenize({field: " " * CONTEXT * LONGEST}).encoded.token_ids) == CONTEXT


def test_little_more_is_tokenized_than_it_takes_to_pass_the_limit(checker):
    ids = checker.prompter.text_ids(" " * 4_000_000, CONTEXT)
    assert [len(checker.prompter.vocabulary.bytes_of(i)) for i in ids[: CONTEXT + 1]] == [LONGEST] * (CONTEXT + 1)
    assert sum(checker.given) < 1.3 * (CONTEXT + 256) * LONGEST
