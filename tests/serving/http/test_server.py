"""The official client, and bad requests, against one real server process."""

import json
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Literal

import anthropic
import httpx
import openai
import pydantic
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from serving_support import COMMAND, environment, stock, stock_text, user

from pagemoe.serving.http.app import BODY_BYTES

KEY, NAME, CONTEXT, BATCH, QUEUE = "sesame", "own/tiny", 60_000, 4, 2
CHAT = {"model": NAME, "messages": user("Hello"), "max_tokens": 4}
ENDLESS = CHAT | {"max_tokens": CONTEXT - 100, "logit_bias": {"256": -100}}


@pytest.fixture(scope="module")
def server(talker, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    words = f"--port 0 --name {NAME} --max-context {CONTEXT} --max-batch {BATCH} --max-queue {QUEUE} --resident 25%"
    variables = environment(folder) | {"PAGEMOE_API_KEY": KEY}
    with ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        command = [*COMMAND, "serve", talker, "--device", "cpu", *words.split()]
        process = stack.enter_context(subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=log))
        stack.callback(process.kill)
        line = process.stdout.readline().decode()
        assert line.startswith(f"Serving {NAME} at http://127.0.0.1:"), (folder / "log").read_text()
        url, headers = httpx.URL(line.split()[-1]), {"Authorization": f"Bearer {KEY}"}
        root = url.copy_with(path="/")
        http = stack.enter_context(httpx.Client(base_url=root, headers=headers, timeout=120, trust_env=False))
        direct = openai.DefaultHttpxClient(trust_env=False)
        client = stack.enter_context(openai.OpenAI(base_url=str(url), api_key=KEY, max_retries=0, http_client=direct))
        direct = anthropic.DefaultHttpxClient(trust_env=False)
        claude = anthropic.Anthropic(base_url=str(root), api_key=KEY, max_retries=0, http_client=direct)
        stack.enter_context(claude)
        yield SimpleNamespace(process=process, http=http, client=client, claude=claude, port=url.port, folder=folder)


def metric(server, name, **labels):
    samples = (s for family in text_string_to_metric_families(server.http.get("/metrics").text) for s in family.samples)
    return sum(sample.value for sample in samples if sample.name == f"pagemoe_{name}" and sample.labels == labels)


def wait_for(server, **gauges):
    deadline = time.monotonic() + 60
    while (found := {name: metric(server, name) for name in gauges}) != gauges:
        assert time.monotonic() < deadline, found
        time.sleep(0.01)


def start(server, body, *, missing=0):
    """An open connection that has sent a request, or all but its last bytes."""
    data, connection = json.dumps(body).encode(), socket.create_connection(("127.0.0.1", server.port), timeout=120)
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\n"
    connection.sendall(f"{head}Content-Length: {len(data) + missing}\r\n\r\n".encode() + data)
    return connection


def chat(server, messages, count=12, **options):
    options = {"temperature": 0, "max_completion_tokens": count} | options
    return server.client.chat.completions.create(model=NAME, messages=messages, **options)


def text_of(server, messages, count=12, **options):
    return chat(server, messages, count, **options).choices[0].message.content


def assert_well(server, talker):
    assert text_of(server, user("Well?"), 4) == stock_text(talker, user("Well?"), 4)


def test_a_greedy_reply_equals_that_of_generate(server, talker):
    reply = openai.types.chat.ChatCompletion.model_validate(chat(server, user("Héllo 🙂")).to_dict())
    (choice,), usage, prompt = reply.choices, reply.usage, len("<user>Héllo 🙂<assistant>".encode()) + 1
    assert (choice.message.content, choice.finish_reason) == (stock_text(talker, user("Héllo 🙂"), 12), "length")
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (prompt, 12, prompt + 12)


def test_a_stream_gives_the_same_reply_in_pieces_then_its_usage(server, talker):
    stream = chat(server, user("Stream"), stream=True, stream_options={"include_usage": True})
    *chunks, last = [openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in stream]
    choices = [chunk.choices[0] for chunk in chunks]
    assert [choice.delta.content for choice in choices] == ["", *stock_text(talker, user("Stream"), 12), None]
    assert choices[0].delta.role == "assistant" and [c.finish_reason for c in choices] == [None] * 13 + ["length"]
    assert (last.choices, last.usage.completion_tokens) == ([], 12) and {chunk.id for chunk in chunks} == {last.id}
    raw = server.http.post("/v1/chat/completions", json=CHAT | {"stream": True})
    assert raw.headers["content-type"] == "text/event-stream" and raw.text.endswith("}\n\ndata: [DONE]\n\n")


def test_replies_inside_a_batch_equal_those_of_generate(server, talker):
    asked = [(user(f"{n} and " * n), 10 + 3 * n) for n in range(1, 6)]
    with start(server, ENDLESS), ThreadPoolExecutor(len(asked)) as pool:
        wait_for(server, running=1)
        replies = list(pool.map(lambda pair: text_of(server, *pair), asked))
    wait_for(server, running=0)
    assert replies == [stock_text(talker, *pair) for pair in asked]
    assert metric(server, "pass_sequences_total") - metric(server, "passes_total") >= sum(n for _, n in asked)


def test_a_second_turn_reuses_the_first(server, talker):
    first = chat(server, user("A first turn"))
    messages = [*user("A first turn"), first.choices[0].message.to_dict(), *user("More")]
    second = chat(server, messages)
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1
    assert second.choices[0].message.content == stock_text(talker, messages, 12)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions_take_text_tokens_and_lists(server, talker):
    create = partial(server.client.completions.create, model=NAME, temperature=0)
    ab, c = stock_text(talker, "ab", 16), stock_text(talker, "c", 16)
    assert openai.types.Completion.model_validate(create(prompt="ab").to_dict()).choices[0].text == ab
    assert "".join(chunk.choices[0].text for chunk in create(prompt=[97, 98], stream=True)) == ab
    several = create(prompt=["ab", "c"], n=2, echo=True)
    assert [choice.text for choice in several.choices] == ["ab" + ab, "ab" + ab, "c" + c, "c" + c]
    assert (several.usage.prompt_tokens, several.usage.completion_tokens) == (3, 64)


def test_stop_strings_and_end_tokens_finish_with_stop(server, talker):
    whole = stock_text(talker, user("Stop"), 12)
    stop, expected = whole[6:9], whole[: whole.index(whole[6:9])]
    (choice,) = chat(server, user("Stop"), stop=stop).choices
    assert (choice.message.content, choice.finish_reason) == (expected, "stop")
    chunks = chat(server, user("Stop"), stop=["?", stop], stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    (choice,) = chat(server, user("Stop"), logit_bias={"256": 100}).choices
    assert (choice.message.content, choice.finish_reason) == ("", "stop")


def test_sampling_follows_its_seed_and_options(server, talker):
    choices = chat(server, user("Dice"), temperature=1.5, top_p=0.9, seed=7, n=2).choices
    expected = [stock_text(talker, user("Dice"), 12, seed=seed, temperature=1.5, top_p=0.9, top_k=0) for seed in (7, 8)]
    assert [choice.message.content for choice in choices] == expected and expected[0] != expected[1]
    unset = text_of(server, user("Dice"), temperature=None, seed=3)
    assert unset == stock_text(talker, user("Dice"), 12, seed=3, top_k=0)
    for narrow in ({"top_p": 0}, {"extra_body": {"top_k": 1}}, {"extra_body": {"min_p": 1}}):
        assert text_of(server, user("Dice"), temperature=2, **narrow) == stock_text(talker, user("Dice"), 12)


def test_parts_roles_tools_and_variables_reach_the_template(server, talker):
    tools, parts = [{"type": "function", "function": {"name": "now"}}], [{"type": "text", "text": t} for t in "ab"]
    sent = [{"role": "developer", "content": "Be brief"}, *user(parts)]
    meant = [{"role": "system", "content": "Be brief"}, *user("a\nb")]
    options = {"tools": tools, "user": "me", "logprobs": False, "extra_body": {"chat_template_kwargs": {"mood": "up"}}}
    with_tools = stock_text(talker, meant, 12, {"tools": tools, "mood": "up"})
    without = stock_text(talker, meant, 12, {"mood": "up"})
    assert text_of(server, sent, **options) == with_tools != without != stock_text(talker, meant, 12)
    assert text_of(server, sent, tool_choice="none", **options) == without


def test_models_health_and_metrics(server, talker):
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve(NAME).id] == [NAME]
    assert server.http.get("/health", headers={"Authorization": ""}).json() == {"status": "ok"}
    names = ("generated_tokens_total", "pager_bytes_read_total", "pager_misses_total")
    before = [metric(server, name) for name in names]
    assert_well(server, talker)
    tokens, *paging = [metric(server, name) - earlier for name, earlier in zip(names, before, strict=True)]
    assert tokens == 4 and min(paging) > 0
    assert (metric(server, "pager_slots"), metric(server, "pager_experts")) == (4, 16)


class Lamp(pydantic.BaseModel):
    room: Literal["attic", "hall"]
    on: bool


LAMP = {"name": "lamp", "description": "Sets a lamp.", "parameters": Lamp.model_json_schema()}


def after_the_result(server, talker, arguments):
    """The reply that a chat with this call and its result gets, written out as the template should be given it."""
    tool = {"type": "function", "function": LAMP}
    written = f'<tool_call>\n{{"name": "lamp", "arguments": {json.dumps(arguments)}}}\n</tool_call>'
    messages = [{"role": "system", "content": f"You may call these tools:\n{json.dumps(tool)}"}, *user("Light")]
    messages += [{"role": "assistant", "content": written}, {"role": "tool", "content": "done"}]
    return stock_text(talker, messages, 12, {"tools": [tool]})


def test_openais_chat_client_runs_a_tool_loop_and_parses(server, talker):
    tools = [{"type": "function", "function": LAMP}]
    (choice,) = chat(server, user("Light"), 200, tools=tools, tool_choice="required", parallel_tool_calls=False).choices
    (call,) = choice.message.tool_calls
    arguments = Lamp.model_validate_json(call.function.arguments).model_dump()
    messages = [*user("Light"), choice.message, {"role": "tool", "tool_call_id": call.id, "content": "done"}]
    assert choice.finish_reason == "tool_calls"
    assert text_of(server, messages, tools=tools) == after_the_result(server, talker, arguments)
    reply = server.client.chat.completions.parse(model=NAME, messages=user("Light"), response_format=Lamp, n=3)
    assert [type(choice.message.parsed) for choice in reply.choices] == [Lamp] * 3
    older = chat(server, user("Light"), 200, functions=[LAMP], function_call={"name": "lamp"}).choices[0]
    assert (older.finish_reason, json.loads(older.message.function_call.arguments)) == ("function_call", arguments)


def test_openais_responses_client_runs_a_tool_loop_and_parses(server, talker):
    request = {"model": NAME, "tools": [{"type": "function", **LAMP}], "temperature": 0}
    with server.client.responses.stream(
        **request, input="Light", tool_choice={"type": "function", "name": "lamp"}, max_output_tokens=200
    ) as s:
        (call,) = s.get_final_response().output
    items = [*user("Light"), call, {"type": "function_call_output", "call_id": call.call_id, "output": "done"}]
    reply = server.client.responses.create(**request, input=items, max_output_tokens=12)
    assert reply.output_text == after_the_result(server, talker, json.loads(call.arguments))
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert isinstance(server.client.responses.parse(model=NAME, input="Light", text_format=Lamp).output_parsed, Lamp)


def test_anthropics_client_runs_a_tool_loop(server, talker):
    tool = {"name": "lamp", "description": "Sets a lamp.", "input_schema": LAMP["parameters"]}
    request, greedy = {"model": NAME, "tools": [tool]}, {"extra_body": {"temperature": 0}}
    forced = {"tool_choice": {"type": "tool", "name": "lamp"}, "max_tokens": 200}
    with server.claude.messages.stream(**request, **greedy, **forced, messages=user("Light")) as stream:
        first = stream.get_final_message()
    (call,) = first.content
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "done"}
    request["messages"] = [*user("Light"), {"role": "assistant", "content": first.content}, *user([result])]
    reply = server.claude.messages.create(**request, **greedy, max_tokens=12)
    assert reply.content[0].text == after_the_result(server, talker, Lamp(**call.input).model_dump())
    assert (first.stop_reason, reply.stop_reason) == ("tool_use", "max_tokens")
    counted = server.claude.messages.count_tokens(**request).input_tokens
    assert counted == reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        server.claude.with_options(api_key="wrong").messages.count_tokens(**request)
    assert refusal.value.body["error"]["type"] == "authentication_error"


def test_an_effort_and_a_limit_beyond_the_context_are_accepted(server, talker):
    options = {"stop": stock_text(talker, user("Go"), 6)[3:], "reasoning_effort": "high"}
    assert chat(server, user("Go"), 10 * CONTEXT, **options).choices[0].finish_reason == "stop"


def stock_logprobs(talker, tokens):
    with torch.no_grad():
        return stock(talker)[0](torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)


def test_logprobs_are_those_of_the_stock_model(server, talker):
    scores = (
        chat(server, user("Odds"), 5, logprobs=True, top_logprobs=3, temperature=2, seed=0).choices[0].logprobs.content
    )
    tokens = [*b"<user>Odds", 256, *b"<assistant>", *(score.bytes[0] for score in scores)]
    for score, row in zip(scores, stock_logprobs(talker, tokens)[-5:], strict=True):
        assert score.logprob == pytest.approx(row[score.bytes[0]].item(), abs=1e-4)
        assert [top.logprob for top in score.top_logprobs] == pytest.approx(row.topk(3).values.tolist(), abs=1e-4)

    prompts = ["é one", "a longer prompt, " * 70, "x"]  # in a shared pass, in a long one, and with nothing to score
    reply = server.client.completions.create(model=NAME, prompt=prompts, echo=True, logprobs=1, max_tokens=0)
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        tokens = list(prompt.encode())
        expected = stock_logprobs(talker, tokens)[range(len(tokens) - 1), tokens[1:]].tolist()
        assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-4)
        assert (choice.text, choice.logprobs.token_logprobs[0]) == (prompt, None)
    first = reply.choices[0].logprobs
    assert (first.tokens[:3], first.text_offset[2:]) == (["bytes:\\xc3", "bytes:\\xa9", " "], [1, 2, 3, 4])
    assert reply.usage.completion_tokens == 0


def test_lm_eval_scores_choices_over_http_as_hflm_does(server, talker, monkeypatch):
    import datasets
    from lm_eval.evaluator import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI
    from lm_eval.tasks import TaskManager

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    rows = [{"question": f"What is {n} and {n}?", "options": [" two", " four", "s"], "answer": n % 3} for n in range(4)]
    task = {"task": "choice", "output_type": "multiple_choice", "doc_to_choice": "options", "doc_to_target": "answer"}
    task |= {"test_split": "test", "doc_to_text": "question"}
    task["custom_dataset"] = lambda **_: {"test": datasets.Dataset.from_list(rows)}

    def scores(model):
        found = simple_evaluate(model=model, tasks=[dict(task)], task_manager=TaskManager(include_defaults=False))
        answers = [answer for sample in found["samples"]["choice"] for answer in sample["filtered_resps"]]
        return *zip(*answers, strict=True), found["results"]["choice"]["acc,none"]

    url = f"http://127.0.0.1:{server.port}/v1/completions"
    served, *rest = scores(LocalCompletionsAPI(base_url=url, model=NAME, tokenizer=str(talker), batch_size=4))
    expected, *expected_rest = scores(HFLM(pretrained=stock(talker)[0], tokenizer=stock(talker)[1]))
    assert served == pytest.approx(expected, rel=1e-4) and len(served) == 12 and rest == expected_rest


def oversized_chunks():
    yield from (b" " * (BODY_BYTES // 4) for _ in range(5))


def changed(**changes):
    return {"content": json.dumps(CHAT | changes)}


def with_schema(schema):
    return changed(response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}})


CALL = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "now", "arguments": "{"}}]}
BAD = {
    "malformed JSON": ({"content": '{"model": '}, 400, "Invalid JSON"),
    "not UTF-8": ({"content": b'{"messages": "\xff"}'}, 400, "Invalid JSON"),
    "deep nesting": ({"content": "[" * 100_000}, 400, "recursion limit"),
    "not an object": ({"content": "[]"}, 400, "object"),
    "half a character": (changed(messages=user("\ud83d")), 400, "Invalid JSON"),
    "no messages": (changed(messages=[]), 400, "messages"),
    "no content": (changed(messages=[{"role": "user"}]), 400, "needs content"),
    "wrong content type": (changed(messages=user(3)), 400, "messages[0]: a message's content"),
    "a number as text": (changed(max_tokens="4"), 400, "max_tokens"),
    "a flag as a number": (changed(stream=1), 400, "stream"),
    "NaN": (changed(temperature=float("nan")), 400, "temperature"),
    "out of range": (changed(top_p=1.5), 400, "top_p"),
    "an unknown token": (changed(logit_bias={"260": 1}), 400, "no token 260"),
    "an image": (changed(messages=user([{"type": "image_url", "image_url": {}}])), 400, "text parts, not 'image_url'"),
    "broken call arguments": (changed(messages=[CALL]), 400, "must be JSON"),
    "too many logprobs": (changed(logprobs=True, top_logprobs=21), 400, "top_logprobs"),
    "no schema": (changed(response_format={"type": "json_schema"}), 400, "needs a `schema`"),
    "an unknown keyword": (with_schema({"type": "array", "uniqueItems": True}), 400, "uniqueItems"),
    "an impossible schema": (with_schema({"type": "integer", "minimum": 2, "maximum": 1}), 400, "cannot be enforced"),
    "a huge schema": (with_schema({"const": "a" * 300_000}), 400, "256 KiB"),
    "a forced call with no tools": (changed(tool_choice="required"), 400, "tool_choice needs tools"),
    "a hosted tool": (changed(tools=[{"type": "web_search"}]), 400, "'web_search' are not supported"),
    "an unknown effort": (changed(reasoning_effort="lots"), 400, "reasoning_effort"),
    "stored state": ({"url": "/v1/responses", "json": {"input": "a", "previous_response_id": "r"}}, 400, "previous_"),
    "an unknown option": (changed(beam_width=4), 400, "beam_width is not supported"),
    "another template": (changed(chat_template_kwargs={"chat_template": "{{ 1 }}"}), 400, "cannot set chat_template"),
    "a refusing template": (changed(messages=user("refuse")), 400, "no such talk"),
    "an overlong prompt": (changed(messages=user("a" * CONTEXT), stream=True), 400, "context_length_exceeded"),
    "an oversized body": (changed(user="a" * BODY_BYTES), 413, "4 MiB"),
    "an oversized body in chunks": ({"content": oversized_chunks()}, 413, "4 MiB"),
    "another model": (changed(model="other"), 404, "model_not_found"),
    "a wrong key": (changed() | {"headers": {"Authorization": "Bearer sesam"}}, 401, "invalid_api_key"),
    "metrics with no key": ({"method": "GET", "url": "/metrics", "headers": {"Authorization": ""}}, 401, "API key"),
    "an unknown path": ({"url": "/v1/embeddings"}, 404, "Not Found"),
    "a wrong method": ({"method": "GET"}, 405, "Not Allowed"),
    "a negative token": ({"url": "/v1/completions", "json": {"prompt": [-1]}}, 400, "no token -1"),
    "no tokens": ({"url": "/v1/completions", "json": {"prompt": [[]]}}, 400, "no tokens"),
    "more choices than places": (changed(n=BATCH + QUEUE + 1), 400, "at most 6"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_request_gets_its_status_and_the_next_one_succeeds(case, server, talker):
    request, status, words = BAD[case]
    answer = server.http.request(**{"method": "POST", "url": "/v1/chat/completions"} | request)
    assert answer.status_code == status and words in answer.text
    assert set(answer.json()["error"]) == {"message", "type", "param", "code"}
    assert_well(server, talker)


def test_the_client_raises_its_own_errors(server):
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(server, user("a"), temperature=3)
    assert (refusal.value.type, refusal.value.param) == ("invalid_request_error", "temperature")


def test_a_full_queue_gets_429_and_dropped_connections_free_their_places(server, talker):
    dropped = metric(server, "requests_total", status="499")
    with ExitStack() as connections:
        for number in range(BATCH):
            connections.enter_context(start(server, ENDLESS | {"stream": bool(number % 2)}))
        wait_for(server, running=BATCH)
        with start(server, ENDLESS), start(server, ENDLESS | {"stream": True}):
            wait_for(server, waiting=QUEUE)
            with pytest.raises(openai.RateLimitError):
                chat(server, user("Me too"))
        wait_for(server, running=BATCH, waiting=0)
    wait_for(server, running=0, waiting=0)
    start(server, CHAT, missing=10).close()
    assert_well(server, talker)
    assert metric(server, "requests_total", status="499") - dropped == BATCH + QUEUE + 1


def test_a_signal_ends_open_requests_and_the_server_cleanly(server):
    """It stops the module's server, so it comes last."""
    with start(server, ENDLESS) as whole, pytest.raises(openai.APIError, match="shutting down"):
        stream = server.client.chat.completions.create(**ENDLESS, stream=True)
        wait_for(server, running=2)
        server.process.send_signal(signal.SIGTERM)
        assert whole.recv(100).startswith(b"HTTP/1.1 503")
        list(stream)
    assert server.process.wait(60) == 143
    assert [line.partition(":")[0] for line in (server.folder / "log").read_text().splitlines()] == ["pager"]
    assert list((server.folder / "pagemoe" / "hot").iterdir())
