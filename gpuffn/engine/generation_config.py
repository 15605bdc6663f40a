"""What a checkpoint says of generation. Each key of transformers' `GenerationConfig` is followed, harmless or refused."""

from dataclasses import dataclass

from gpuffn.errors import UnsupportedError
from gpuffn.io.settings import Settings
from gpuffn.kernels.sampling import ALWAYS, Sampling

FOLLOWED = {
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
    *("eos_token_id", "stop_strings", "suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "min_new_tokens"),
}
HARMLESS = {
    # How much is generated is the caller's to say.
    *("max_length", "max_new_tokens", "max_time", "num_return_sequences", "forced_eos_token_id"),
    # For beam search, which is refused, or for a model with an encoder.
    *("early_stopping", "length_penalty", "diversity_penalty", "decoder_start_token_id", "low_memory"),
    # How the same distribution is computed or reported.
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size", "compile_config"),
    *("disable_compile", "continuous_batching_config", "renormalize_logits", "remove_invalid_values"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
    *("pad_token_id", "bos_token_id", "transformers_version", "_from_model_config"),
    # Drafting.
    *("use_mtp", "is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule", "speculation_type"),
    *("assistant_confidence_threshold", "prompt_lookup_num_tokens", "max_matching_ngram_size", "assistant_early_exit"),
    *("assistant_lookbehind", "target_lookbehind", "assistant_ensemble_weight"),
}
# With the values that change nothing.
REFUSED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(["num_beams", "num_beam_groups", "guidance_scale", "encoder_repetition_penalty"], (1,)),
    **dict.fromkeys(["no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "penalty_alpha", "token_healing"], (0,)),
    **dict.fromkeys(["sequence_bias", "constraints", "force_words_ids"], ([], {})),
    **dict.fromkeys(
        ["forced_bos_token_id", "exponential_decay_length_penalty", "watermarking_config", "dola_layers"], ()
    ),
    "min_length": (0, 1),
}
REFUSED_IN_SAMPLING: dict[str, tuple[object, ...]] = {
    "typical_p": (1,),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "top_h": (),
}


@dataclass(frozen=True)
class GenerationConfig:
    sampling: Sampling
    """Greedy unless the checkpoint asks for sampling. Its filters also apply to a temperature that the caller gives."""
    end_tokens: frozenset[int]
    stop: list[str]
    bans: dict[int, int]
    """For some tokens, the number of a sequence's first draws that cannot give them."""


def _bans(settings: Settings, end_tokens: frozenset[int]) -> dict[int, int]:
    words = settings.listed("bad_words_ids", list)
    if not all(len(word) == 1 and isinstance(word[0], int) for word in words):
        raise UnsupportedError(f"{settings.origin}: bad_words_ids of more than one token are not implemented")
    bans = dict.fromkeys(settings.listed("begin_suppress_tokens", int), 1)
    if least := settings.integer("min_new_tokens", 0, 0):
        bans |= dict.fromkeys(end_tokens, least)
    bans |= dict.fromkeys({word[0] for word in words} - end_tokens, ALWAYS)
    return bans | dict.fromkeys(settings.listed("suppress_tokens", int), ALWAYS)


def read_generation_config(settings: Settings, vocabulary: int) -> GenerationConfig:
    samples = settings.get("do_sample")
    for key, neutral in (REFUSED | REFUSED_IN_SAMPLING if samples else REFUSED).items():
        settings.require(key, *neutral)
    sampling = Sampling(
        temperature=settings.real("temperature", 1.0, zero=True) if samples else 0.0,
        top_k=max(0, settings.integer("top_k", 0, -1)),
        top_p=min(1.0, settings.real("top_p", 1.0, zero=True)),
        min_p=min(1.0, settings.real("min_p", 0.0, zero=True)),
        repetition_penalty=settings.real("repetition_penalty", 1.0),
    )
    end_tokens = frozenset(settings.listed("eos_token_id", int))
    bans = {token: draws for token, draws in _bans(settings, end_tokens).items() if 0 <= token < vocabulary}
    return GenerationConfig(sampling, end_tokens, settings.listed("stop_strings", str), bans)
