"""Each key of transformers' `GenerationConfig` is followed, harmless or refused."""

FOLLOWED = {
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
    *("eos_token_id", "stop_strings", "suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "min_new_tokens"),
}
HARMLESS = {
    # How much is generated is the caller's to say.
    *("max_length", "max_new_tokens", "max_time", "num_return_sequences", "forced_eos_token_id"),
    # These are for beam search, which is refused, or for a model with an encoder.
    *("early_stopping", "length_penalty", "diversity_penalty", "decoder_start_token_id", "low_memory"),
    # These say how the same distribution is computed or reported.
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size", "compile_config"),
    *("disable_compile", "continuous_batching_config", "renormalize_logits", "remove_invalid_values"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
    *("pad_token_id", "bos_token_id", "transformers_version", "_from_model_config"),
    # These are for drafting, which leaves the distribution as it is.
    *("use_mtp", "is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule", "speculation_type"),
    *("assistant_confidence_threshold", "prompt_lookup_num_tokens", "max_matching_ngram_size", "assistant_early_exit"),
    *("assistant_lookbehind", "target_lookbehind", "assistant_ensemble_weight"),
}
# Each of these keys is refused unless it has one of these values, which change nothing.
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
