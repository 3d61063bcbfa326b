import json
from itertools import islice

import pytest
import torch
from servers import HANG, chat_stub, launched, reply
from tiny import NEVER, PROMPT

import prss
from prss.paraphrasers.cleaning import candidates_in

SMALL_LLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GOOD = "an oil painting of a coastal lighthouse at sundown"


def remote(address, **settings):
    return prss.OpenAIParaphraser(
        "m", address, **{"min_similarity": None, "max_attempts": 3} | settings
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('1. "a tall tower"\n2) a beacon\n\n- a light', ["a tall tower", "a beacon", "a light"]),
        ("Sure! Here are some options:\n* a beacon\nLet me know if you want more.", ["a beacon"]),
        ("Here is the reworded prompt: a beacon", ["a beacon"]),
        ("**Paraphrase:** a beacon", ["a beacon"]),
        ("<think>\nthe user wants\n</think>\na beacon", ["a beacon"]),
        ("I\u2019m sorry, but I can\u2019t help with that.", []),
        ("As an AI, I cannot create images.", []),
        ("3 towers at 5.30 pm", ["3 towers at 5.30 pm"]),
        ('"Dusk" beside "Dawn"', ['"Dusk" beside "Dawn"']),
    ],
)
def test_replies_are_cleaned(text, expected):
    assert list(candidates_in(text, PROMPT)) == expected


def test_the_prompts_own_words_are_no_refusal():
    assert list(candidates_in("Sorry, closed: a sign", "a sign saying Sorry")) == [
        "Sorry, closed: a sign"
    ]


def test_echoes_and_duplicates_are_dropped_and_attempts_are_bounded():
    with chat_stub(reply(PROMPT.upper() + "."), reply(GOOD), reply(GOOD.title())) as (address, log):
        assert list(remote(address, max_attempts=5)(PROMPT)) == [GOOD]
    assert len(log) == 5


def test_candidates_that_lost_the_meaning_are_rejected():
    with chat_stub(reply(f"a bowl of tomato soup\n{GOOD}\nThat is a lovely idea")) as (address, _):
        assert list(prss.OpenAIParaphraser("m", address, max_attempts=1)(PROMPT)) == [GOOD]


def test_marked_words_survive():
    with chat_stub(reply("a puppy\nan SKS hound\nthe tasks of a dog")) as (address, log):
        found = list(remote(address, keep=["sks", "absent"])("a sks dog"))
    assert found == ["sks, a puppy", "an sks hound", "sks, the tasks of a dog"]
    assert log[0][0]["messages"][0]["content"].endswith(": sks.")


def test_the_request_holds_only_what_the_user_set(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    with chat_stub(reply(GOOD)) as (address, log):
        assert next(remote(address, instruction="Reword.")(PROMPT)) == GOOD
        next(remote(address, options={"temperature": 0.8})(PROMPT))
    messages = [{"role": "system", "content": "Reword."}, {"role": "user", "content": PROMPT}]
    assert log[0] == ({"model": "m", "messages": messages}, "Bearer secret")
    assert (len(log), log[1][0]["temperature"]) == (2, 0.8)


def test_the_cache_repeats_a_run_without_the_server(tmp_path):
    with chat_stub(reply("one"), reply("two"), reply("three"), reply("four")) as (address, log):
        assert list(islice(remote(address, cache=tmp_path)(PROMPT), 2)) == ["one", "two"]
        assert list(remote(address, cache=tmp_path)(PROMPT)) == ["one", "two", "three"]
        assert len(log) == 3
        assert next(remote(address, cache=tmp_path, seed=1)(PROMPT)) == "four"
        for file in tmp_path.iterdir():
            file.write_text("{")
        assert next(remote(address, cache=tmp_path)(PROMPT)) == "four"


@pytest.mark.parametrize("bad", [(429, {}), (500, {}), reply(None), reply("an oil pain", "length")])
def test_a_passing_fault_is_ridden_out(bad):
    with chat_stub(bad, reply(GOOD)) as (address, _):
        assert list(remote(address)(PROMPT)) == [GOOD]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [((429, {}), "429"), ((500, {}), "500"), (HANG, "timed out"), ((200, {}), "no reply")],
)
def test_a_lasting_fault_is_one_error(bad, cause):
    timeout = 0.2 if bad is HANG else 30
    with chat_stub(bad) as (address, log), pytest.raises(prss.ParaphraseError, match=cause):
        list(remote(address, timeout=timeout, retries=1)(PROMPT))
    assert len(log) <= 2


@pytest.mark.slow
def test_a_real_transformers_server():
    sampling = {"generation_config": json.dumps({"do_sample": True, "max_new_tokens": 80})}
    command = "transformers", "serve", SMALL_LLM, "--host", "127.0.0.1", "--dtype", "float32"
    with launched(*command) as (_, address):
        options = {"extra_body": sampling, "seed": 0, "max_tokens": 80}
        paraphraser = prss.OpenAIParaphraser(
            SMALL_LLM, f"{address}/v1", 120, options=options, min_similarity=0.4
        )
        found = next(paraphraser("a red bicycle leaning against a wall"))
    assert found != "a red bicycle leaning against a wall"
    assert any(word in found.lower() for word in ("bicycle", "bike", "wall"))


@pytest.mark.slow
def test_a_local_model_is_seeded_and_leaves_the_global_generator_alone():
    def run(paraphraser):
        return list(paraphraser("a red bicycle leaning against a wall"))

    paraphraser = prss.LocalParaphraser(SMALL_LLM, max_attempts=5, min_similarity=0.4, cache=False)
    first, state = run(paraphraser), torch.get_rng_state()
    assert run(paraphraser) == first != []
    assert torch.equal(torch.get_rng_state(), state)
    paraphraser.seed = 1
    assert run(paraphraser) != first


def test_the_default_model_is_not_loaded_for_clean_prompts(pipe):
    guard = prss.Guard(pipe, NEVER, method="prss")
    guard(PROMPT, num_inference_steps=1)
    assert isinstance(guard.paraphraser, prss.LocalParaphraser)
    assert "_loaded" not in vars(guard.paraphraser)


def test_fixed_lists_in_the_authors_form(tmp_path):
    row = {"caption": "<i>A</i>", "index": 7} | {
        f"caption{n}": f"1. text {n}" for n in range(25, 0, -1)
    }
    (path := tmp_path / "lists.jsonl").write_text(json.dumps(row))
    prss.FixedParaphraser.load(path).save(tmp_path / "saved.jsonl")
    for file in tmp_path.iterdir():
        lists = prss.FixedParaphraser.load(file)
        assert lists("<i>A</i>") == [f"1. text {n}" for n in range(1, 26)]
        assert lists("another prompt") == []


def test_a_file_without_lists_is_explained(tmp_path):
    (path := tmp_path / "lists.csv").write_text("prompt,other\na,b\n")
    with pytest.raises(prss.InputError, match=r"line 2.*paraphrases"):
        prss.FixedParaphraser.load(path)


@pytest.mark.parametrize(
    "reply",
    [
        "The user wants a boat.\nLet me see\n</think>\n\na small ship",
        "<think>\nA boat, then.</think>a small ship",
        "one idea</think>another</think> a small ship\n<think>and cut off",
    ],
)
def test_reasoning_is_no_paraphrase(reply):
    assert list(candidates_in(reply, "a boat")) == ["a small ship"]
