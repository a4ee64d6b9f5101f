"""OpenAI's routes through the official client, against transformers."""

import json

import numpy as np
import pytest
import torch
from jsonschema import Draft202012Validator
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.openai_client import HELLO, chat, complete, connected, dictating, gist, streamed_chat
from tests.support.oracle import Oracle, tokens_of


@pytest.fixture(scope="module")
def served(bundle):
    with connected(bundle, max_running=3) as running:
        yield running


@pytest.fixture
def client(served):
    return served[2]


def generated(oracle, ids, count):
    """transformers' own greedy loop, without the embedding's rows that no token owns."""
    unowned = list(range(oracle.real, oracle.model.config.vocab_size))
    found = oracle.model.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False, suppress_tokens=unowned)
    return found[0, len(ids) :].tolist()


def chat_ids(oracle, messages):
    return oracle.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def logprobs_of(oracle, ids):
    """`[positions, vocabulary]`: row p predicts the token at p + 1."""
    return oracle.model(torch.tensor([ids])).logits[0, :, : oracle.real].log_softmax(-1).numpy()


def test_greedy_answers_equal_transformers(client, oracle):
    ids = chat_ids(oracle, [{"role": "system", "content": "Be brief"}, *HELLO])
    expected = generated(oracle, ids, 12)
    parts = [{"type": "text", "text": "Be brief"}]
    answer = chat(client, [{"role": "developer", "content": parts}, *HELLO], temperature=0, max_completion_tokens=12)
    assert gist(answer.choices[0]) == (None, oracle.tokenizer.decode(expected, skip_special_tokens=True), [], "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(ids), 12)
    ids = oracle.tokenizer.encode("Once upon")
    answer = complete(client, "Once upon", temperature=0)
    assert answer.choices[0].text == oracle.tokenizer.decode(generated(oracle, ids, 16), skip_special_tokens=True)
    assert [model.id for model in client.models.list()] == [client.models.retrieve(answer.model).id]


def test_a_sentencepiece_answer_loses_the_tokenizers_space_and_a_continuation_keeps_it(bundle_of, model_of):
    tokenizer = Oracle(model_of("llama")).tokenizer
    with connected(bundle_of("llama")) as (_, app, client), dictating(app, "so it is"):
        ids = tokenizer.encode("so it is", add_special_tokens=False)
        assert chat(client).choices[0].message.content == tokenizer.decode(ids) == "so it is"
        prefilled = chat(client, [*HELLO, {"role": "assistant", "content": "Well,"}])
        assert prefilled.choices[0].message.content == " so it is"
        choice = complete(client, "and", echo=True, logprobs=0).choices[0]
    assert choice.text == "and so it is"
    assert choice.logprobs.tokens[:5] == ["<s>", " a", "n", "d", " s"]
    assert choice.logprobs.text_offset[:6] == [0, 0, 1, 2, 3, 5]


@pytest.mark.parametrize(
    ("said", "fields", "content", "reason"),
    [
        ("a 🙂 é 日本", {}, "a 🙂 é 日本", "stop"),
        ("one END two", {"stop": ["zz", "END"]}, "one ", "stop"),
        ("ab cd ef", {"stop": "b c"}, "a", "stop"),
        ("EN EEND", {"stop": "END"}, "EN E", "stop"),
        ("ends in EN", {"stop": "END"}, "ends in EN", "stop"),
        ("a🙂b🙃c", {"stop": "🙃"}, "a🙂b", "stop"),
        ("a<s>b<s>c", {"stop": ["", "b<s>"]}, "a", "stop"),
        ("-🙂", {"max_tokens": 3}, "-\ufffd", "length"),
        ("", {}, "", "stop"),
    ],
)
def test_a_stream_adds_up_to_the_whole_answer_and_never_splits_a_character(served, said, fields, content, reason):
    _, app, client = served
    with dictating(app, said):
        whole, (chunks, joined) = chat(client, **fields), streamed_chat(client, **fields)
        pieces = complete(client, "a", stream=True, **{"max_tokens": 50} | fields)
        assert "".join(piece.choices[0].text for piece in pieces) == content
    assert gist(whole.choices[0]) == gist(joined.choices[0]) == (None, content, [], reason)
    assert chunks[-1].choices == []
    assert chunks[-1].usage.completion_tokens == whole.usage.completion_tokens
    assert len(chunks) > 4 or len(content) < 4


def test_sampling_follows_the_seed_and_each_choice_has_its_own(served):
    server, _, client = served
    fields = {"seed": 5, "n": 5, "top_p": 0.9, "temperature": 1.5, "max_tokens": 6}
    whole, (_, joined) = chat(client, **fields), streamed_chat(client, **fields)
    texts = [choice.message.content for choice in whole.choices]
    assert texts == [choice.message.content for choice in joined.choices]
    assert len(set(texts)) == 5 and whole.usage.completion_tokens == 30
    analyzed = server.analyze(chat=HELLO, sites=[], seed=5, top_p=0.9, temperature=1.5, max_new_tokens=6)
    assert texts[0] == analyzed[-1]["completion"]
    greedy = chat(client, temperature=0, max_tokens=6).choices[0].message.content
    assert chat(client, top_p=0, seed=-1, max_tokens=6).choices[0].message.content == greedy


def test_a_sampled_tokens_logprob_is_the_models_even_outside_the_top(served, oracle):
    server, _, client = served
    fields = {"logprobs": True, "top_logprobs": 3, "temperature": 2, "seed": 1, "max_tokens": 8}
    entries = chat(client, **fields).choices[0].logprobs.content
    streamed = streamed_chat(client, **fields)[1].choices[0].logprobs.content
    assert [entry.bytes for entry in streamed] == [entry.bytes for entry in entries]
    prompt = chat_ids(oracle, HELLO)
    analyzed = server.analyze(chat=HELLO, sites=[], temperature=2, seed=1, max_new_tokens=8)
    ids = [token["id"] for token in tokens_of(analyzed)[len(prompt) :]]
    rows = logprobs_of(oracle, prompt + ids)[len(prompt) - 1 : -1]
    np.testing.assert_allclose([entry.logprob for entry in entries], rows[range(8), ids], atol=1e-3)
    top = [[each.logprob for each in entry.top_logprobs] for entry in entries]
    np.testing.assert_allclose(top, -np.sort(-rows)[:, :3], atol=1e-3)
    assert any(entry.logprob < entry.top_logprobs[-1].logprob for entry in entries)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_a_batch_of_token_ids_is_scored_as_an_evaluation_harness_needs(client, oracle, max_tokens):
    """It sums `token_logprobs[context:-1]`, and calls a token greedy if its value `==` the best of `top_logprobs`."""
    long = np.random.default_rng(0).integers(2, oracle.real, 150).tolist()
    prompts = [long, [7], long[:40], [9, 8, *generated(oracle, [9, 8], 3)], long[:100]]
    fields = {"temperature": 0, "max_tokens": max_tokens, "logprobs": 1, "seed": 1234, "echo": True}
    answer = complete(client, prompts, **fields)
    for ids, choice in zip(prompts, answer.choices, strict=True):
        rows, found = logprobs_of(oracle, ids), choice.logprobs
        expected = [*rows[range(len(ids) - 1), ids[1:]], *[rows[-1].max()] * max_tokens]
        assert found.token_logprobs[0] is found.top_logprobs[0] is None
        np.testing.assert_allclose(found.token_logprobs[1:], expected, atol=1e-3)
        pairs = zip(found.token_logprobs[1 : len(ids)], found.top_logprobs[1:], strict=False)
        assert [own == max(top.values()) for own, top in pairs] == list(rows[:-1].argmax(1) == ids[1:])
        assert choice.text.startswith(oracle.tokenizer.decode(ids))
    assert answer.usage.prompt_tokens == sum(map(len, prompts))


def test_an_eos_is_listed_in_a_text_completion_so_that_a_harness_can_drop_it(served):
    _, app, client = served
    with dictating(app, ""):
        choice = complete(client, "1 2", echo=True, logprobs=1, max_tokens=1).choices[0]
    assert (choice.text, choice.logprobs.tokens, choice.finish_reason) == ("1 2", ["1", " 2", "</s>"], "stop")


def test_the_next_turn_comes_from_the_cache_unless_its_salt_differs(client, oracle):
    first = [{"role": "user", "content": "Tell me about caches"}]
    answer = chat(client, first, max_tokens=3, extra_body={"cache_salt": "a"})
    second = [*first, answer.choices[0].message.model_dump(), *HELLO]
    usages = [chat(client, second, max_tokens=1, logprobs=True, extra_body={"cache_salt": s}).usage for s in "ab"]
    assert usages[0].prompt_tokens_details.cached_tokens >= len(chat_ids(oracle, first)) - 1
    assert usages[1].prompt_tokens_details.cached_tokens == 0


def test_bodies_fit_the_official_types_and_our_openapi_document(served):
    server = served[0]
    document = server.get("/openapi.json").json()

    def check(path, kind, **request):
        text = server.post_to(path, max_tokens=2, n=2, **request).text
        events = text.removesuffix("data: [DONE]\n\n").split("data: ")[1:] if request.get("stream") else [text]
        operation = document["paths"][path]["post"]
        for value, place in ((request, "requestBody"), *((json.loads(each), "200") for each in events)):
            schema = (operation | operation["responses"])[place]["content"]["application/json"]["schema"]
            Draft202012Validator(schema | {"components": document["components"]}).validate(value)
        assert events and [kind.model_validate_json(each, strict=True) for each in events]

    check("/v1/chat/completions", ChatCompletion, messages=HELLO, logprobs=True, top_logprobs=2)
    usage = {"include_usage": True}
    check("/v1/chat/completions", ChatCompletionChunk, messages=HELLO, stream=True, stream_options=usage)
    check("/v1/completions", Completion, prompt=["a", "b"], logprobs=1)
