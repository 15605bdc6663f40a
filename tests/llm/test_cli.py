import os
import re
import signal
import subprocess
import sys

import pytest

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
