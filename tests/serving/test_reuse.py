"""A second turn starts from the first one's state, and a long prompt lets others by."""

from dataclasses import replace

import pytest
from mixer_support import save_kind
from serving_support import drain, random_prompt, reply_of, stock_tokens, submit

from pagemoe.checkpoint.folder import load_tokenizer
from pagemoe.serving.prefix_cache import NextTurn

HISTORY = "{% for m in messages %}<{{ m.role }}>{{ m.content }}</>{% endfor %}"
THINKING = HISTORY + "{% if add_generation_prompt %}<assistant><think>{{ '</think>' if brief }}{% endif %}"


@pytest.fixture(scope="module", params=["qwen3_5", "gemma4", "nemotron_h"])
def thinker(request, tmp_path_factory):
    folder = save_kind(tmp_path_factory.mktemp(request.param), request.param, max_position_embeddings=512)
    (folder / "chat_template.jinja").write_text(THINKING)
    return folder


def prompt_for(tokenizer, *texts, **variables):
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    return tokenizer.encode(
        tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **variables)
    )


def answer(service, folder, *prompts):
    sequences = [submit(service, prompt, 3) for prompt in prompts]
    drain(service)
    assert [reply_of(sequence) for sequence in sequences] == [stock_tokens(folder, prompt, 3) for prompt in prompts]
    return [sequence.reused for sequence in sequences]


def test_each_turn_reuses_the_last_although_the_history_omits_its_thinking_prefix(thinker, open_service):
    # As in `chat`, the cache has room for one context, and the talk fills most of it.
    service, talk = open_service(thinker, max_batch=1, max_context=400), ["A long question. " * 14]
    assert answer(service, thinker, prompt_for(service.tokenizer, *talk)) == [0]
    for brief in (True, False):
        before, talk = prompt_for(service.tokenizer, *talk), [*talk, "Yes.", "Why?"]
        prompt = prompt_for(service.tokenizer, *talk, brief=brief)
        assert answer(service, thinker, prompt) == [len(before) - len("<think>")]
        assert len(before) - len("<think>") > 0.8 * len(prompt)
    assert service.scheduler.totals["passes"] == 9  # a snapshot costs no pass of its own


def test_a_snapshot_has_room_where_a_window_is_most_of_the_context(tmp_path, open_service):
    (save_kind(tmp_path, "gemma4", sliding_window=100) / "chat_template.jinja").write_text(THINKING)
    service, question = open_service(tmp_path, max_batch=1, max_context=160), "Well? " * 15
    first = prompt_for(service.tokenizer, question)
    answer(service, tmp_path, first)
    assert answer(service, tmp_path, prompt_for(service.tokenizer, question, "No", "Oh")) == [
        len(first) - len("<think>")
    ]


def test_choices_a_retry_and_a_common_system_prompt_start_from_snapshots(thinker, open_service):
    service, system = open_service(thinker, max_context=400), "Be brief. " * 8
    first, second, third = (prompt_for(service.tokenizer, system + word) for word in ("One", "Six", "Ten"))
    assert answer(service, thinker, first, first) == [0, len(first) - len("<think>")]
    assert answer(service, thinker, first) == [len(first) - len("<think>")]
    assert answer(service, thinker, second) + answer(service, thinker, third) == [0, len("<user>" + system)]


@pytest.mark.parametrize(
    ("template", "omitted"),
    [
        (THINKING, "<think>"),
        (HISTORY + "{% if add_generation_prompt %}<assistant>{% endif %}", ""),
        ("{% for m in messages %}{{ m.content }}|{% endfor %}{% if add_generation_prompt %}(hm){% endif %}", "(hm)"),
        ("{% for m in messages %}{{ m.content }}|{% endfor %}", ""),
    ],
)
def test_the_place_where_the_next_turn_parts_is_learnt_from_the_template(tiny, template, omitted):
    tokenizer = load_tokenizer(tiny)
    tokenizer.chat_template = template
    prompt, next_turn = prompt_for(tokenizer, "Hello", "Hi", "Again"), NextTurn(tokenizer)
    assert tokenizer.decode(prompt[next_turn.repeats(prompt) :]) == omitted
    assert next_turn.repeats([1, 2, 3]) == 3


@pytest.fixture
def long_passes(thinker, open_service):
    service = open_service(thinker, max_context=256, resident=1)
    service.scheduler.limits = replace(service.scheduler.limits, pass_tokens=16, long_tokens=100)
    return service


def test_a_lone_long_prompt_reads_each_expert_once_a_long_pass(thinker, long_passes):
    pager = long_passes.model.pager
    before, sequence = pager.stats(), submit(long_passes, random_prompt(200, 0), 1)
    drain(long_passes)
    assert reply_of(sequence) == stock_tokens(thinker, random_prompt(200, 0), 1)
    assert pager.stats().bytes_read - before.bytes_read <= 2 * pager.cache.experts * pager.cache.weights.slot_bytes
    assert long_passes.scheduler.totals["passes"] == 2


def test_a_short_request_is_served_between_the_layers_of_a_long_prompt(thinker, long_passes):
    long, short, progress = submit(long_passes, random_prompt(200, 0), 3), [], []

    def arrive(*_):
        if not short:
            short.append(submit(long_passes, random_prompt(5, 1), 2))
            short.append(submit(long_passes, random_prompt(150, 2), 2))
        progress.append((long.cached, short[0].generated))

    model = long_passes.model
    with model.get_input_embeddings().register_forward_hook(arrive), model.lm_head.register_forward_hook(arrive):
        drain(long_passes)
    assert (0, 2) in progress  # it had ended before the long prompt's first pass did
    for sequence in (long, *short):
        prompt = sequence.tokens[: sequence.prompt_length]
        assert reply_of(sequence) == stock_tokens(thinker, prompt, sequence.generated)
