"""Decoding in the shape of Llama 3.1 8B, beside transformers in eager bf16 on the same CUDA GPU. Weights are random."""

import statistics
import time

import gpuffn as gf
from benchmarks import ffn_peers
from benchmarks.report import Report
from gpuffn.bench.models import SHAPES, RandomLlama, time_model

NAME, PROMPT, DECODE = "Llama 3.1 8B", 64, 64


def pytorch_rate(torch, checkpoint, where):
    import transformers

    shape = checkpoint.shape
    config = transformers.LlamaConfig(
        **checkpoint.settings.values, intermediate_size=shape.intermediate, vocab_size=shape.vocabulary
    )
    with torch.device(where), torch.no_grad():
        model, rates = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval(), []
        for _ in range(4):
            cache = transformers.DynamicCache(config=config)
            token = model(torch.arange(PROMPT)[None], past_key_values=cache).logits[:, -1:].argmax(-1)
            token.item()
            start = time.perf_counter()
            for _ in range(DECODE):
                token = model(token, past_key_values=cache).logits.argmax(-1)
            token.item()
            rates.append(DECODE / (time.perf_counter() - start))
            assert cache.get_seq_length() == PROMPT + DECODE
    return statistics.median(rates[1:])


def main():
    report = Report("llama_8b")
    try:
        torch = ffn_peers.require_cuda(report.info)
    except ffn_peers.UnavailableError as reason:
        return report.skip("decode of the 8B shape beside PyTorch", reason)
    checkpoint = RandomLlama(NAME, SHAPES[NAME])
    ours, theirs = (
        time_model(gf.load(checkpoint, context=1024), checkpoint, PROMPT, DECODE)[1],
        pytorch_rate(torch, checkpoint, "cuda"),
    )
    report.add("decode, gpuffn Q4_K", ours, "tokens/s")
    report.add("decode, PyTorch eager bf16", theirs, "tokens/s")
    report.add("decode, gpuffn over PyTorch", ours / theirs, "×", at_least=2)


if __name__ == "__main__":
    main()
