import os
import re
import select
import signal
import subprocess
import sys

import pytest

import gpuffn as gf
from tests.support import ROOT, run_cli
from tests.support.tiny_models import edit_json, tiny_model


def user(text):
    return {"role": "user", "content": text}


def test_run(tiny, model):
    options = "--max-tokens", 9, "--temperature", 0.9, "--seed", 4, "--top-k", 50
    same = {"max_tokens": 9, "temperature": 0.9, "seed": 4, "top_k": 50}
    for flags, completion in [((), model.chat([user("Hi")], **same)), (("--raw",), model.generate("Hi", **same))]:
        done = run_cli("run", tiny("llama")[0], "Hi", *options, *flags)
        assert done.stdout == completion.text.replace("\r", "\n") + "\n"
        assert "tokens/s" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "words"), [(["--temperature", -1], "temperature"), (["--adapter", "abacus"], "abacus")]
)
def test_an_error_is_one_line(arguments, words, tiny):
    done = run_cli("run", tiny("llama")[0], "Hi", *arguments)
    assert (done.returncode, done.stdout) == (1, "")
    assert re.fullmatch(f"error: .*{words}.*", done.stderr.splitlines()[-1])
    assert "Traceback" not in done.stderr


def test_piped_input_follows_the_prompt(tiny, model):
    def prompt_tokens(*arguments, input):
        done = run_cli("run", tiny("llama")[0], *arguments, "--max-tokens", 1, input=input)
        return int(re.search(r"Prefill: (\d+) tokens", done.stderr)[1])

    encode = model.tokenizer.encode_chat
    assert prompt_tokens("What?", input="\ufeffIt is\r\nfig.\r\n") == len(encode([user("What?\n\nIt is\nfig.")]))
    assert prompt_tokens(input="fig\n") == len(encode([user("fig")]))
    assert "A prompt must" in run_cli("run", tiny("llama")[0], input="").stderr


@pytest.mark.parametrize(("option", "words"), [("--max-tokens", "at --max-tokens."), ("--context", "raise --context.")])
def test_the_limit_that_stopped_an_answer_is_named(option, words, tiny):
    assert run_cli("run", tiny("llama")[0], "Hi", "--raw", option, 4).stderr.strip().endswith(words)


def test_version_and_help():
    assert run_cli("--version").stdout == f"gpuffn {gf.__version__}\n"
    assert "--temperature" in run_cli("run", "-h").stdout


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_several_lines_are_one_turn(tiny, model):
    import pty

    terminal, theirs = pty.openpty()
    command = [sys.executable, "-m", "gpuffn", "chat", tiny("llama")[0], "--max-tokens", "1"]
    process = subprocess.Popen(
        command, cwd=ROOT, stdin=theirs, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    )

    def typed(keys, until):
        """What is shown up to the prompt that follows `until`."""
        os.write(terminal, keys)
        shown = b""
        while b">>>" not in shown.partition(until)[2]:
            assert select.select([terminal], [], [], 60)[0], shown
            shown += os.read(terminal, 4096)
        return shown

    try:
        typed(b"", b"leaves.")
        for keys in (b"1a\rb\rc\r", b"\x1b[200~2a\rb\rc\x1b[201~\r", b"3a\x1b\rb\x1b\rc\r", b'"""4a\rb\rc"""\r'):
            counts = re.findall(rb"Prefill: (\d+) tokens", typed(keys, b"Prefill"))
            whole = len(model.tokenizer.encode_chat([user("1a\nb\nc")]))
            assert list(map(int, counts)) in ([whole], [whole - 6])  # the start of the turn may be cached
            typed(b"/reset\r", b"\x1b[?2004l")
        assert b"Alt-Enter" in typed(b"/help\r", b"Start over")
    finally:
        process.kill()
        process.wait()


def test_chat_keeps_history(tiny):
    done = run_cli("chat", tiny("llama")[0], "--max-tokens", 3, input=f"one\n\n{'long ' * 60}\ntwo\n/reset\none\n")
    assert done.returncode == 0, done.stderr
    assert "context of 256 tokens" in done.stderr
    first, second, again = map(int, re.findall(r"Prefill: (\d+) tokens", done.stderr))
    assert first == 22
    assert first < second < 2 * first
    assert again < first


@pytest.mark.skipif(os.name != "posix", reason="needs SIGINT")
def test_ctrl_c_stops_the_answer_and_keeps_the_conversation(tmp_path):
    tiny_model("llama", tmp_path, max_position_embeddings=4096, eos_token_id=None)
    edit_json(tmp_path / "tokenizer_config.json", "eos_token")
    command = [sys.executable, "-m", "gpuffn", "chat", tmp_path, "--max-tokens", "500"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(
        command, cwd=ROOT, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **pipes
    ) as process:
        process.stdin.write(b"one\n")
        process.stdin.flush()
        process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        errors = process.communicate(b"one\n", timeout=120)[1].decode()
    assert process.returncode == 0, errors
    assert int(re.search(r"Stopped\.\nPrefill: (\d+) tokens", errors)[1]) > 22  # a fresh conversation would be cached
