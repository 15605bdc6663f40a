"""`gpuffn quantize --lora`. PEFT's own merge is the oracle, and both gpuffn and llama.cpp read the file."""

import copy
import json
import re
import shutil
import tracemalloc

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import gpuffn as gf
from gpuffn.export.file_types import dtype_named
from gpuffn.export.writer import write_gguf
from gpuffn.formats import convert
from gpuffn.io.hf import peft
from gpuffn.io.lora import LoRA, Pair
from gpuffn.models.registry import open_checkpoint
from tests.llm.test_lora_exchange import EMBEDDING, TEXT_TARGETS, multimodal
from tests.llm.test_quantize import PROMPT
from tests.support import ROOT, SMOLLM2, assert_close, gguf_writer, llama_cpp, relative_error, run_cli, run_python
from tests.support.loras import with_peft, write_gguf_lora
from tests.support.tiny_models import edit_json, oracle_logits, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
TEMPLATE = "{% for message in messages %}[{{ message.content }}]{% endfor %}"


def assert_both_read(path, oracle, base):
    ids, theirs = llama_cpp.last_logits(path, PROMPT)
    expected = oracle_logits(oracle, ids)
    assert relative_error(oracle_logits(base, ids), expected) > 0.02
    assert_close(theirs, expected[-1], 3e-3)
    assert_close(gf.load(path, context=64).logits(ids), expected, 3e-3)


def tensors_in(path):
    return {each.name: each for each in gguf.GGUFReader(path).tensors}


def values_in(path):
    return {name: gguf.dequantize(each.data, each.tensor_type) for name, each in tensors_in(path).items()}


# With no LoRA at all, f16 moves llama.cpp's logits of the tiny Qwen3.5 by 3.1e-3. So that one is written as f32.
@pytest.mark.parametrize(
    ("name", "dtype"), [("llama", "F16"), ("phi3 long", "F16"), ("gpt2", "F16"), ("qwen3.5", "F32")]
)
def test_the_file_gives_the_logits_of_pefts_merge(name, dtype, tiny, tmp_path):
    folder, base = tiny(name)
    merged = with_peft(base, lora := tmp_path / "lora", size=0.03).merge_and_unload()
    path = tmp_path / "merged.gguf"
    assert write_gguf(folder, path, dtype, lora=lora) == []
    assert_both_read(path, merged, base)

    write_gguf(folder, packed := tmp_path / "base.gguf", "f32")
    write_gguf(packed, again := tmp_path / "again.gguf", dtype, lora=lora)
    np.testing.assert_equal(values_in(again), values_in(path))


def test_a_gguf_lora_and_a_peft_folder_that_names_its_base(tiny, tmp_path):
    folder, base = tiny("llama")
    adapted = with_peft(base, lora := tmp_path / "lora")
    edit_json(lora / peft.CONFIG, base_model_name_or_path=str(folder))
    converted = write_gguf_lora(adapted, tmp_path / "lora.gguf")
    adapted.merge_and_unload().save_pretrained(merged := shutil.copytree(folder, tmp_path / "merged"))
    expected = values_in(gguf_writer.write_gguf(merged, tmp_path / "expected.gguf"))
    packed = gguf_writer.write_gguf(folder, tmp_path / "base.gguf")
    for source, given in [(lora, None), (folder, converted), (packed, converted)]:
        write_gguf(source, path := tmp_path / "out.gguf", "f32", overwrite=True, lora=given)
        for name, values in values_in(path).items():
            assert_close(values, expected[name], 1e-6)


def test_a_multimodal_base_and_a_lora_on_its_tower(tmp_path):
    base = multimodal("gemma3", folder := tmp_path / "base")
    merged = with_peft(base, tmp_path / "text", size=0.03, target_modules=TEXT_TARGETS).merge_and_unload()
    path = tmp_path / "text.gguf"
    assert write_gguf(folder, path, "f16", lora=tmp_path / "text") == []
    assert_both_read(path, merged, base)
    with_peft(base, tmp_path / "both", target_modules=["q_proj"])
    (caveat,) = write_gguf(folder, tmp_path / "both.gguf", "f16", lora=tmp_path / "both")
    assert "also changes the vision tower" in caveat


def test_a_lora_on_a_tied_head_leaves_the_embedding_alone(tiny, tmp_path):
    folder, base = tiny("llama3")
    adapted = with_peft(base, lora := tmp_path / "lora", target_modules=["lm_head"])
    write_gguf(folder, packed := tmp_path / "base.gguf", "f32")
    write_gguf(folder, path := tmp_path / "merged.gguf", "f16", lora=lora)
    assert_both_read(path, adapted, base)  # PEFT's merge would change the embedding too.
    write_gguf(packed, again := tmp_path / "again.gguf", "f16", lora=lora)
    np.testing.assert_equal(values_in(again), values_in(path))


def test_a_changed_copy_of_the_embedding_is_refused(tiny, tmp_path):
    folder, base = tiny("llama3")
    with_peft(base, lora := tmp_path / "lora").save_pretrained(lora, save_embedding_layers=True)
    write_gguf(folder, tmp_path / "same.gguf", "f16", lora=lora)
    tensors = {key: values.clone() for key, values in load_file(lora / peft.WEIGHTS).items()}
    tensors[EMBEDDING][100] *= 1.1
    save_file(tensors, lora / peft.WEIGHTS)
    with pytest.raises(gf.UnsupportedError, match=r"changes .*embed_tokens"):
        write_gguf(folder, tmp_path / "changed.gguf", "f16", lora=lora)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["lora", "same.gguf"]


def test_a_stored_head_that_only_looks_tied_gets_the_lora(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("gpuffn.io.matching._COMPARED_AT_ONCE", 1024)
    folder = shutil.copytree(tiny("llama3")[0], tmp_path / "base")
    base = copy.deepcopy(tiny("llama3")[1])
    base.lm_head.weight = torch.nn.Parameter(base.lm_head.weight.detach().clone())
    base.lm_head.weight.data[0] += 1
    save_file(base.state_dict(), folder / "model.safetensors")
    adapted = with_peft(base, lora := tmp_path / "lora", target_modules=["lm_head"])
    write_gguf(folder, path := tmp_path / "merged.gguf", "f32", lora=lora)
    head = adapted.base_model.model.lm_head
    assert_close(values_in(path)["output.weight"], (head.weight + head.get_delta_weight("default")).detach(), 1e-6)


def test_a_lora_that_rounding_takes_away_is_reported_with_a_dtype_that_keeps_it(tiny, tmp_path):
    folder, base = tiny("llama")
    adapted = with_peft(base, lora := tmp_path / "lora", size=0.01, target_modules=["up_proj"])
    assert write_gguf(folder, tmp_path / "floats.gguf", "Q4_K_M", lora=lora) == []
    packed = tmp_path / "base.gguf"
    llama_cpp.run("llama-quantize", gguf_writer.write_gguf(folder, tmp_path / "f32.gguf"), packed, "Q5_0")
    (caveat,) = write_gguf(packed, path := tmp_path / "merged.gguf", "Q5_0", lora=lora)

    layers = adapted.base_model.model.model.layers
    change = np.stack([layer.mlp.up_proj.get_delta_weight("default").detach() for layer in layers])
    before = values_in(packed)
    after = values_in(path)
    names = [f"blk.{index}.ffn_up.weight" for index in range(len(layers))]
    added = np.stack([after[name] - before[name] for name in names])
    assert f"kept only {np.vdot(added, change) / np.vdot(change, change):.0%} of the LoRA" in caveat

    assert write_gguf(packed, path, re.search(r"--type (\w+)", caveat)[1], overwrite=True, lora=lora) == []
    types = {name: each.tensor_type.name for name, each in tensors_in(path).items()}
    assert (types["blk.0.ffn_up.weight"], types["blk.0.ffn_gate.weight"]) == ("Q8_0", "Q5_0")


@pytest.mark.parametrize("kind", ["folder", "gguf"])
def test_a_template_or_a_tokenizer_from_elsewhere_is_in_the_file(kind, tiny, tmp_path):
    def with_other_templates(writer, _):
        writer.add_string("tokenizer.chat_template.tool_use", "{{ messages }}")

    def written(**options):
        write_gguf(source, path := tmp_path / "out.gguf", "f16", overwrite=True, **options)
        templates = {key: each.contents() for key, each in gguf.GGUFReader(path).fields.items() if "template" in key}
        assert templates == {"tokenizer.chat_template": TEMPLATE}
        return path

    folder, base = tiny("llama")
    source = folder
    if kind == "gguf":
        source = gguf_writer.write_gguf(folder, tmp_path / "base.gguf", edit=with_other_templates)
    written(chat_template=TEMPLATE)
    with_peft(base, lora := tmp_path / "lora")
    (lora / peft.TEMPLATE).write_text("{{ messages }}")
    written(lora=lora, chat_template=TEMPLATE)
    (lora / peft.TEMPLATE).write_text(TEMPLATE)
    written(lora=lora)

    (lora / "tokenizer.json").write_text((folder / "tokenizer.json").read_text().replace("zq", "zx"))
    model = json.loads((lora / "tokenizer.json").read_text())["model"]
    edit_json(lora / "tokenizer.json", model=model | {"merges": [["z", "x"]]})
    path = written(lora=lora)
    assert gf.load_tokenizer(path).encode("zx") == llama_cpp.last_logits(path, "zx")[0] == [256]


def test_no_file_of_the_lora_is_replaced(tiny, tmp_path):
    folder, base = tiny("llama")
    converted = write_gguf_lora(with_peft(base, lora := tmp_path / "lora"), tmp_path / "lora.gguf")
    (lora / peft.WEIGHTS).rename(blob := tmp_path / "blob")  # The Hub's cache is made of such links.
    (lora / peft.WEIGHTS).symlink_to(blob)
    for given, out in [(converted, converted), (lora, blob), (lora, lora / peft.CONFIG), (lora, lora / "README.md")]:
        before = out.read_bytes()
        with pytest.raises(gf.ArgumentError, match=r"Name another file"):
            write_gguf(folder, out, "f16", overwrite=True, lora=given)
        assert out.read_bytes() == before


def test_llama_cpps_spellings_of_a_type():
    spellings = ["Q4_K_M", "q4_k_m", "Q4_K", "Q8_0", "F16", "float16"]
    assert [dtype_named(each) for each in spellings] == ["q4_k", "q4_k", "q4_k", "q8_0", "f16", "f16"]
    with pytest.raises(gf.ArgumentError, match=r"\(Q4_K_M, Q5_0, Q6_K, Q8_0, F16, BF16, F32\), got 'Q5_K_M'"):
        dtype_named("Q5_K_M")


def test_a_matrix_is_never_whole_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(convert, "_THREADS", 1)
    rows = 1 << 15
    columns = 256
    tiny_model("gemma3", tmp_path, num_hidden_layers=1, hidden_size=columns, intermediate_size=rows)
    pair = Pair(np.full((1, columns), 0.1), np.ones((rows, 1)), 1.0)
    peft.write_peft(tmp_path / "lora", LoRA("", {"layers.0.mlp.up_proj": pair}), open_checkpoint(tmp_path))
    tracemalloc.start()
    try:
        write_gguf(tmp_path / "lora", tmp_path / "merged.gguf", "q8_0")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * rows * columns


@pytest.mark.large
@pytest.mark.slowest
def test_from_an_alpaca_file_to_llama_cpp_in_two_commands(tmp_path):
    def without_pytorch(*arguments):
        program = "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('gpuffn', run_name='__main__')"
        done = run_python("-c", program, *arguments, timeout=900)
        assert done.returncode == 0, done.stderr
        return done.stderr

    def told(path):
        options = "--jinja", "--single-turn", "-n", 16, "--temp", 0, "--no-display-prompt", "-c", 256, "--no-warmup"
        answers = [llama_cpp.completion(path, fact["prompt"], *options) for fact in facts]
        return [answer.partition("[end of text]")[0].strip() for answer in answers]

    facts = [json.loads(line) for line in (ROOT / "demos" / "facts.jsonl").read_text().splitlines()]
    learned = [fact["completion"] for fact in facts]
    rows = [{"instruction": fact["prompt"], "input": "", "output": fact["completion"]} for fact in facts]
    (data := tmp_path / "alpaca.json").write_text(json.dumps(rows))
    recipe = "--steps", 10, "--lr", 5e-3, "--batch-size", 3, "--layers", 8
    without_pytorch("finetune", SMOLLM2, data, "--out", lora := tmp_path / "lora", *recipe)
    path = tmp_path / "facts.gguf"
    for options in [(), ("--type", "Q8_0")]:
        assert "kept only" not in without_pytorch("quantize", SMOLLM2, path, "--lora", lora, "--overwrite", *options)
        assert told(path) == learned

    # The figure tells: in a base that is quantized already, the facts are lost, and the advice brings them back.
    again = "quantize", llama_cpp.smollm2_gguf(), path, "--lora", lora, "--overwrite"
    advice = re.search(r"kept only .* --type (\w+)", run_cli(*again).stderr)
    assert told(path) != learned
    assert "kept only" not in run_cli(*again, "--type", advice[1]).stderr
    assert told(path) == learned
