"""A server with no key, in this process, where its model's replies and failures can be scripted."""

import json
import os
import shutil
import socket
import threading
from unittest import mock

import anthropic
import httpx
import openai
import pydantic
import pytest
from serving_support import script_replies, user
from tokenizers import decoders
from training_support import cli

from pagemoe.pager.errors import PagemoeError
from pagemoe.serving.http import app, exchange
from pagemoe.serving.http.access import Access
from pagemoe.serving.http.server import Server
from pagemoe.serving.sampler import Sampler

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("weather", "now")]
CALLS = (
    '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call><tool_call>{"name": "now"}</tool_call>'
)


@pytest.fixture
def service(talker, open_service):
    return open_service(talker, max_context=512)


@pytest.fixture
def client(service, request):
    access = Access(key=None, open_to_all=False, **getattr(request, "param", {}))
    server = Server(service, "tiny", access)
    with access.listen("localhost", 0) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        thread = threading.Thread(target=server.run, args=(listener, lambda: None))
        thread.start()
        direct = openai.DefaultHttpxClient(trust_env=False)
        with openai.OpenAI(base_url=url, api_key="none", max_retries=0, http_client=direct) as client:
            yield client
        server.stop()
        thread.join()


def test_tool_calls_and_reasoning_reach_the_client_whole_and_streamed(client, monkeypatch):
    script_replies(monkeypatch, "<think>Look it up.</think>" + CALLS)
    request = {"model": "tiny", "messages": user("Rain?"), "tools": TOOLS}
    (whole,) = client.chat.completions.create(**request).choices
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**request, stream=True):
        state.handle_chunk(chunk)
    for choice in (whole, state.current_completion_snapshot.choices[0]):
        calls = choice.message.tool_calls
        assert [(c.function.name, c.function.arguments) for c in calls] == [
            ("weather", '{"city": "Oslo"}'),
            ("now", "{}"),
        ]
        assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "Look it up.")
        assert not choice.message.content and len({call.id for call in calls}) == 2

    results = [{"role": "tool", "tool_call_id": call.id, "content": "wet"} for call in whole.message.tool_calls]
    request["messages"] += [whole.message, *results]
    assert len(client.chat.completions.create(**request, parallel_tool_calls=False).choices[0].message.tool_calls) == 1


def post(client, path, **body):
    """The answer; or for a stream, its events."""
    answer = httpx.post(f"{client.base_url}{path}", json=body, trust_env=False, timeout=120)
    assert answer.status_code == 200, answer.text
    lines = answer.text.splitlines()
    return (
        [json.loads(line[6:]) for line in lines if line.startswith("data: ")] if body.get("stream") else answer.json()
    )


def test_responses_have_the_official_types_and_can_be_sent_back(client, monkeypatch):
    script_replies(monkeypatch, "<think>Look it up.</think>Wait." + CALLS.replace("now", "clock__now"))
    tools = [{"type": "function", "name": name, "parameters": {}, "strict": False} for name in ("weather", "now")]
    tools[1] = {"type": "namespace", "name": "clock", "description": "", "tools": [tools[1]]}
    whole = openai.types.responses.Response.model_validate(post(client, "responses", input="Rain?", tools=tools))
    adapter = pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent)
    events = [adapter.validate_python(e) for e in post(client, "responses", input="Rain?", tools=tools, stream=True)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == "Wait."
    for reply in (whole, events[-1].response):
        thought, said, first, second = reply.output
        assert (reply.status, thought.content[0].text, said.content[0].text) == ("completed", "Look it up.", "Wait.")
        assert (first.arguments, second.namespace, second.name) == ('{"city": "Oslo"}', "clock", "now")
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "wet"} for call in whole.output[2:]]
    assert client.responses.create(model="tiny", input=[*user("Rain?"), *whole.output, *results], tools=tools).output


def test_messages_have_the_official_types_and_can_be_sent_back(client, monkeypatch):
    script_replies(monkeypatch, "<think>Look it up.</think>Wait." + CALLS)
    request = {"messages": user("Rain?"), "max_tokens": 999, "tools": [{"name": "weather", "input_schema": {}}]}
    whole = post(client, "messages", **request)
    thought, said, first, _ = anthropic.types.Message.model_validate(whole).content
    assert (thought.thinking, said.text, first.input) == ("Look it up.", "Wait.", {"city": "Oslo"})
    adapter = pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent)
    kinds = [adapter.validate_python(event).type for event in post(client, "messages", **request, stream=True)]
    blocks = ["content_block_start", "content_block_stop"] * 4
    assert [k for k in kinds if k != "content_block_delta"] == [
        "message_start",
        *blocks,
        "message_delta",
        "message_stop",
    ]
    request["messages"] += [{"role": "assistant", "content": whole["content"]}, *user("Go on")]
    stopped = post(client, "messages", **request, stop_sequences=["ait"])
    assert (stopped["stop_reason"], stopped["stop_sequence"]) == ("stop_sequence", "ait")


@pytest.mark.parametrize(
    ("path", "sign"), [("chat/completions", ": keep-alive"), ("messages", '"ping"'), ("responses", "in_progress\ndata")]
)
def test_a_stream_is_kept_alive_until_its_first_token(client, monkeypatch, path, sign):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.01)
    heard = threading.Event()
    monkeypatch.setattr(Sampler, "choose", lambda *_: heard.wait(120) and 256)
    body, text = {"input" if path == "responses" else "messages": user("Hi"), "stream": True}, ""
    with httpx.stream("POST", f"{client.base_url}{path}", json=body, trust_env=False, timeout=100) as answer:
        for part in answer.iter_text():
            if (text := text + part).count(sign) >= 3:
                heard.set()
    assert heard.is_set()


@pytest.mark.parametrize("client", [{"origins": ("https://page.invalid",), "hosts": ("box",)}], indirect=True)
def test_listed_origins_and_hosts_are_answered(client):
    def ask(method="GET", **headers):
        return httpx.request(method, f"{client.base_url}models", headers=headers, trust_env=False)

    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    for answer in (ask(Origin="https://page.invalid"), ask("OPTIONS", Origin="https://page.invalid", **asking)):
        assert (answer.status_code, answer.headers["access-control-allow-origin"]) == (200, "https://page.invalid")
    assert [ask(Host=name).status_code for name in ("box:8000", "other")] == [200, 403]
    other = ask(Origin="https://other.invalid")
    assert other.status_code == 403 and "access-control-allow-origin" not in other.headers
    for flag, value in (("--allow-origin", "https://page.invalid/"), ("--allow-host", "box:8000")):
        assert flag in cli("serve", "absent", flag, value).refusal


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_completion_keeps_the_space_that_sentencepiece_drops_from_the_start_of_a_text(client, service, monkeypatch):
    backend = service.tokenizer.backend_tokenizer
    backend.decoder = decoders.Sequence([backend.decoder, decoders.Fuse(), decoders.Strip(" ", 1, 0)])  # as Mixtral has
    script_replies(monkeypatch, " Paris")
    choices = client.completions.create(model="tiny", prompt=["It is", ""], echo=True).choices
    whole = [service.tokenizer.decode(list(text)) for text in (b"It is Paris", b" Paris")]
    assert [choice.text for choice in choices] == whole == ["It is Paris", "Paris"]
    assert client.chat.completions.create(model="tiny", messages=user("Where?")).choices[0].message.content == "Paris"


def test_a_failure_gets_500_with_its_cause_only_in_the_log(client, caplog):
    request = {"model": "tiny", "messages": user("Hi"), "max_tokens": 2}
    with mock.patch.object(Sampler, "choose", side_effect=OSError("/secret/path is unreadable")):
        with pytest.raises(openai.InternalServerError) as whole:
            client.chat.completions.create(**request)
        with pytest.raises(openai.APIError, match="failed on the server"):
            list(client.chat.completions.create(**request, stream=True))
    assert "secret" not in whole.value.response.text and caplog.text.count("/secret/path") == 2
    assert client.chat.completions.create(**request).usage.completion_tokens == 2


def test_without_a_key_only_local_pages_and_names_are_answered(client):
    def status(**headers):
        return httpx.get(f"{client.base_url}models", headers=headers, trust_env=False).status_code

    assert [status(), status(Host="[::1]:80"), status(Origin="http://localhost:3000")] == [200] * 3
    assert [status(Host="site.invalid"), status(Origin="https://site.invalid"), status(Origin="null")] == [403] * 3
    assert Access(key=None, open_to_all=True).objection({"host": "site.invalid"}) is None


def test_a_body_that_never_comes_gets_408(client, monkeypatch):
    monkeypatch.setattr(app, "BODY_SECONDS", 0.05)
    with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=60) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


def test_another_address_needs_a_key_or_the_opt_out(monkeypatch):
    monkeypatch.delenv("PAGEMOE_API_KEY", raising=False)
    with mock.patch.object(socket, "create_server") as bind:
        for host in ("0.0.0.0", ""):
            assert "--allow-unauthenticated" in cli("serve", "absent", "--host", host).refusal
        assert "API key must be" in cli("serve", "absent", "--host", "0.0.0.0", "--api-key", "").refusal
        assert not bind.called
        for access in (Access(key="k", open_to_all=False), Access(key=None, open_to_all=True)):
            access.listen("0.0.0.0", 80)
        assert [call.args[0] for call in bind.call_args_list] == [("0.0.0.0", 80)] * 2


def test_a_port_in_use_and_a_missing_extra_each_get_one_line():
    access = Access(key=None, open_to_all=False)
    with access.listen("127.0.0.1", 0) as taken, pytest.raises(PagemoeError, match=r"cannot listen .* in use$"):
        access.listen("127.0.0.1", taken.getsockname()[1])
    with mock.patch.dict("sys.modules", uvicorn=None):
        assert "pip install '.[serve]'" in cli("serve", "absent").refusal


class TestWithASourceOfItsOwn:
    @pytest.fixture
    def service(self, talker, open_service, tmp_path):
        return open_service(shutil.copytree(talker, tmp_path / "source"), max_context=512, resident=2)

    def test_a_truncated_source_makes_the_server_unhealthy(self, client, tmp_path):
        def health():
            return httpx.get(str(client.base_url).removesuffix("v1/") + "health", trust_env=False)

        assert health().status_code == 200
        os.truncate(tmp_path / "source" / "model.safetensors", 10_000)
        assert (health().status_code, health().json()["status"]) == (503, "unhealthy")
