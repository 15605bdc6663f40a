"""Work that makes a model build and submit its kernels, for drivers that compile and do not compute."""


def exercise(model, prompts, batches):
    """Prefill each length of prompt and decode each size of batch, both greedily and by sampling."""
    options = {"max_tokens": 2, "ignore_eos": True}
    sampled = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.1, "seed": 1}
    completions = []
    for sampling in ({"temperature": 0}, sampled):
        for length in prompts:  # each of its own token, so that none is found in the cache
            completions.append(model.generate([1 + len(completions)] * length, **options, **sampling))
        for size in batches:
            batch = [[1 + index] for index in range(size)]
            completions += model.generate_batch(batch, max_batch=size, progress=False, **options, **sampling)
    assert [len(each.tokens) for each in completions] == [2] * 2 * (len(prompts) + sum(batches))
