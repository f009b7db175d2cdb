"""`pagemoe chat`, from a pipe and at a terminal."""

import io
import os
import re
import select
import shutil
import subprocess
import sys

import pytest
from serving_support import COMMAND, TEMPLATE, environment, script_replies, stock_text, user
from training_support import cli

SYSTEM = [{"role": "system", "content": "Be brief"}]


@pytest.fixture
def chat(talker, monkeypatch):
    def chat(typed, *words, source=talker):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed.encode()), encoding="ascii"))
        return cli("chat", source, "--device", "cpu", "--resident", 3, *words)

    return chat


def assistant(text):
    return [{"role": "assistant", "content": text}]


def counts(text):
    """Each turn's prompt, generated and reused tokens."""
    return [tuple(map(int, found)) for found in re.findall(r"\[(\d+) \+ (\d+) tokens, (\d+) reused", text)]


def test_turns_see_the_system_prompt_and_history_and_reuse_the_cache(chat, talker):
    done = chat("Héllo\n\ntwo\\\nlines\n/reset\nAgain\n/exit\nunread\n", "--system", "Be brief", "--max-new-tokens", 9)
    first = stock_text(talker, SYSTEM + user("Héllo"), 9)
    second = stock_text(talker, SYSTEM + user("Héllo") + assistant(first) + user("two\nlines"), 9)
    assert (done.status, done.out.splitlines()) == (0, [first, second, stock_text(talker, SYSTEM + user("Again"), 9)])
    (prompt, generated, _), (_, _, reused), _ = counts(done.err)
    assert reused == prompt + generated - 1


def test_sampling_flags_give_the_reply_of_generate(chat, talker):
    flags = ("--temperature", 1.4, "--top-p", 0.9, "--seed", 5, "--max-new-tokens", 12)
    assert (
        chat("Dice", *flags).out
        == cli("generate", talker, "--prompt", "Dice", *flags).out
        != chat("Dice", *flags[-2:]).out
    )


def test_the_generation_config_binds_chat_as_it_binds_generate(chat, talker, tmp_path):
    source = shutil.copytree(talker, tmp_path / "model")
    (source / "generation_config.json").write_text('{"no_repeat_ngram_size": 1}')
    expected = stock_text(talker, user("Dice"), 12, no_repeat_ngram_size=1)
    assert (
        chat("Dice", "--max-new-tokens", 12, source=source).out
        == expected + "\n"
        != chat("Dice", "--max-new-tokens", 12).out
    )
    assert cli("generate", source, "--prompt", "Dice", "--max-new-tokens", 12).out == expected + "\n"


def test_old_turns_are_dropped_to_fit_and_a_message_that_cannot_fit_is_refused(chat, talker):
    done = chat("one\ntwo\nthree\n" + "x" * 80, "--max-context", 64, "--max-new-tokens", 4)
    assert done.out.splitlines()[2] == stock_text(talker, user("three"), 4)
    assert "The oldest 4 messages were dropped" in done.err
    assert done.status == 1 and done.err.splitlines()[-1].startswith("error: the context is 64 tokens")


def test_reasoning_goes_to_stderr_and_stays_out_of_the_history(chat, monkeypatch):
    script_replies(monkeypatch, "<think>\nHm\x1b[2J.\n</think>\n\nYes.")
    done = chat("a\nb\n")
    assert done.out == "Yes.\nYes.\n" and done.err.count("Hm[2J.") == 2
    assert counts(done.err)[1][0] == len("<user>a.<assistant>Yes..<user>b.<assistant>")


def test_an_unknown_command_is_an_error_but_a_path_is_a_message(chat, talker):
    done = chat("/etc/hosts is long\n/reset\n//frob\n/frob\n", "--max-new-tokens", 4)
    assert done.out.splitlines() == [stock_text(talker, user(text), 4) for text in ("/etc/hosts is long", "/frob")]
    assert done.status == 1 and "there is no command '/frob'" in done.err


def test_thinking_can_be_switched(chat, talker, tmp_path):
    source = shutil.copytree(talker, tmp_path / "model")
    (source / "chat_template.jinja").write_text(TEMPLATE + "{% if enable_thinking is false %}brief{% endif %}")
    off, on = (stock_text(source, user("a"), 6, {"enable_thinking": think}) for think in (False, True))
    assert chat("a\n/reset\n/think\na\n", "--no-think", "--max-new-tokens", 6, source=source).out.split() == [off, on]
    assert cli("generate", source, "--prompt", "a", "--no-think", "--max-new-tokens", 6).out == off + "\n" != on + "\n"
    assert "no switch for thinking" in chat("", "--no-think").err


TWELVE_LETTERS = "(?<![0-9])[a-z]{12}"  # an escape sequence ends in a digit and a letter


@pytest.mark.skipif(sys.platform != "linux", reason="needs a pseudo-terminal and setsid")
def test_ctrl_c_stops_the_reply_and_not_the_chat(talker, tmp_path):
    ours, theirs = os.openpty()
    command = ["setsid", "--ctty", "--wait", *COMMAND, "chat", talker, "--device", "cpu", "--max-context", "60000"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)

    def exchange(keys, pattern):
        os.write(ours, keys)
        seen = ""
        while True:
            assert select.select([ours], [], [], 120)[0], seen
            seen += os.read(ours, 4096).decode()
            if re.search(pattern, seen, re.DOTALL):
                return seen

    with subprocess.Popen(command, env=environment(tmp_path), **streams) as process:
        os.close(theirs)
        try:
            exchange(b"", ">>>")
            assert stock_text(talker, user("Go"), 12) in exchange(b"Go\n", TWELVE_LETTERS)
            [(prompt, generated, _)] = counts(exchange(b"\x03", r"stopped\].*>>>"))
            exchange(b"refuse\n", "no such talk.*>>>")
            exchange(b"On\n", TWELVE_LETTERS)
            assert counts(exchange(b"\x03", r"stopped\].*>>>"))[0][2] >= prompt + generated - 1
            exchange(b"/frob\n", "no command '/frob'.*>>>")
            exchange(b"/reset\n", "forgotten.*>>>")
            pasted = stock_text(talker, user("a\n/exit"), 12)
            for keys in (b"\x1b[200~a\r/exit\x1b[201~\r", b"\x1b[A\x1b[A\r"):  # a paste; the same from the history
                assert pasted in exchange(keys, TWELVE_LETTERS)
                exchange(b"\x03", r"stopped\].*>>>")
                exchange(b"/reset\n", "forgotten.*>>>") if keys.endswith(b"~\r") else None
            os.write(ours, b"/exit\n")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)
