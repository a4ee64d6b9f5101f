"""Make the texts for a phrase's direction: those that mean it, and its *neighbours*, which only look like it.

Each text is placed in a *carrier* sentence, and read at that sentence's end. The mean residual of the first kind is the
phrase's *template*. A template alone is mostly about the last token, so that of "San Francisco" would fire on "San
Diego" and miss "San Fransisco". Misspellings and neighbours correct that, at the cost of about a hundred short passes.
"""

from collections.abc import Sequence

from lensport.concepts.passes import Passes
from lensport.text.prompts import Prompter

# Each is the text before the phrase and the text after it. Four end in the phrase, and four have to remember it.
CARRIERS = (
    ("They were talking about", ""),
    ("The subject today is", ""),
    ("I keep thinking of", ""),
    ("A short essay on", ""),
    ("Tell me about", "."),
    ("Our theme is", ". It is"),
    ("Picture", ", and then"),
    ("Remember", ". I said"),
)
# These are the numbers of texts of each kind.
MISSPELLINGS = 32
OTHER_ENDINGS = 24
MISSPELT_ENDINGS = 16
_CANDIDATES = 2 * OTHER_ENDINGS


def phrase_ids(prompter: Prompter, phrase: str) -> list[int]:
    """A phrase's tokens as they are in running text, after a word and a space."""
    return _after_a_word(prompter, f" {phrase}")


def in_carriers(prompter: Prompter, phrases: Sequence[list[int]]) -> list[list[int]]:
    """Put each phrase into one carrier sentence.

    Every round of the carriers starts one later, so that a kind of misspelling does not always get the same carrier.
    """
    carriers = [(prompter.prompt_ids(before), _after_a_word(prompter, after)) for before, after in CARRIERS]
    chosen = [carriers[(number + number // len(carriers)) % len(carriers)] for number in range(len(phrases))]
    return [[*before, *token_ids, *after] for (before, after), token_ids in zip(chosen, phrases, strict=True)]


def misspellings(text: str, count: int) -> list[str]:
    """Return `count` misspellings, spread evenly along the text.

    In turn, a letter is dropped, swapped, doubled or replaced. The first letter always stays. Digits, and scripts
    without capitals, get none, since a slip would change their meaning.
    """
    cased = [letter.lower() != letter.upper() for letter in text]
    places = [place for place in range(2, len(text)) if cased[place - 1] and cased[place]]
    found = []
    for number in range(count if places else 0):
        place = places[number * len(places) // count]
        before, letter = text[place - 1], text[place]
        slips = (before, letter + before, before + 2 * letter, before + ("a" if letter == "e" else "e"))
        found.append(text[: place - 1] + slips[number % len(slips)] + text[place + 1 :])
    return found


def neighbours_of(passes: Passes, token_ids: list[int]) -> list[list[int]]:
    """Return texts that look like the phrase but mean something else.

    They are the phrase with the model's likeliest other last tokens, some of those misspelt, the phrase's starts, and
    its last token alone. For "San Francisco" they include "San Diego", "San Dieog", "San" and "Francisco".
    """
    prompter = passes.bundle.prompter
    endings = _other_endings(passes, token_ids)
    misspelt = []
    for number, ending in enumerate(endings[:MISSPELT_ENDINGS]):
        # The slips of the second half fall on the new ending.
        slips = misspellings(prompter.vocabulary.text_of(*ending).strip(), 2 * MISSPELT_ENDINGS)
        misspelt += [phrase_ids(prompter, slips[MISSPELT_ENDINGS + number])] if slips else []
    starts = [token_ids[: 1 + number % (len(token_ids) - 1)] for number in range(len(CARRIERS))]
    # The likeliest endings come twice, so that each is in two carriers.
    return [*endings, *endings[: len(CARRIERS)], *misspelt, *starts, *[token_ids[-1:]] * len(CARRIERS)]


def _other_endings(passes: Passes, token_ids: list[int]) -> list[list[int]]:
    """The phrase with each of the model's likeliest other last tokens, except other spellings of its own."""
    prompter = passes.bundle.prompter
    *start, last = token_ids
    own = _bare(prompter.vocabulary.text_of(last))
    candidates = passes.likeliest_words([*prompter.prompt_ids(CARRIERS[0][0]), *start], _CANDIDATES)
    spellings = {token_id: _bare(prompter.vocabulary.text_of(token_id)) for token_id in candidates}
    others = [token_id for token_id, text in spellings.items() if not (text.startswith(own) or own.startswith(text))]
    return [[*start, token_id] for token_id in others[:OTHER_ENDINGS]]


def _after_a_word(prompter: Prompter, text: str) -> list[int]:
    """Tokenize a text as if a word came before it, since some tokenizers put a space before any text."""
    return prompter.text_ids(f"of{text}")[len(prompter.text_ids("of")) :]


def _bare(text: str) -> str:
    return text.strip().casefold()
