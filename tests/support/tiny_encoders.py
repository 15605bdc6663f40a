"""Tiny random embedding models and rerankers, saved by sentence-transformers."""

import string

import sentence_transformers as st
import tokenizers
import torch
import transformers
from sentence_transformers.sentence_transformer import modules

from tests.support.tiny_models import SPECIALS, randomized, tiny_config, write_tokenizer

_SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 96}
_WORDS = ["the", "sea", "in", "winter", "cat"]


def _wordpiece():
    letters = string.ascii_lowercase + string.digits + string.punctuation
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{each}" for each in letters[:36]), *_WORDS]
    return transformers.BertTokenizer({piece: index for index, piece in enumerate(pieces)}, model_max_length=64)


def _unigram():
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *string.printable[:94], *(f"▁{word}" for word in _WORDS), "<mask>"]
    return transformers.XLMRobertaTokenizer([(piece, -1 - index / 100) for index, piece in enumerate(pieces)])


def _bytes(folder, frame):
    write_tokenizer(folder)
    core = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    specials = [(each, core.token_to_id(each)) for each in SPECIALS]
    core.post_processor = tokenizers.processors.TemplateProcessing(single=frame, special_tokens=specials)
    named = {"bos_token": SPECIALS[0], "eos_token": SPECIALS[2], "pad_token": SPECIALS[1]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **named)


def save_body(name, folder, kind=transformers.AutoModel, **changes):
    folder.mkdir(exist_ok=True)
    if name == "bert":
        tokenizer = _wordpiece()
        config = transformers.BertConfig(vocab_size=len(tokenizer), max_position_embeddings=80, **_SIZES | changes)
    elif name == "xlm-roberta":
        tokenizer, sizes = _unigram(), _SIZES | {"max_position_embeddings": 66, "type_vocab_size": 1}
        config = transformers.XLMRobertaConfig(vocab_size=len(tokenizer), **sizes | changes)
        tokenizer.model_max_length = 64
    elif name == "mpnet":
        pieces = ["<s>", "<pad>", "</s>", "<mask>", *sorted(_wordpiece().get_vocab())]
        tokenizer = transformers.MPNetTokenizer({piece: index for index, piece in enumerate(pieces)})
        config = transformers.MPNetConfig(vocab_size=len(tokenizer), max_position_embeddings=66, **_SIZES | changes)
    else:
        tokenizer = _bytes(folder, f"{SPECIALS[0]} $A {SPECIALS[2]}" if name == "gemma3" else f"$A {SPECIALS[2]}")
        config = tiny_config(name, **changes)
    model = randomized(kind.from_config(config))
    for key, values in model.state_dict().items():
        values += "LayerNorm.weight" in key
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def tiny_embedder(name, folder, modes="mean", dense=(), normalize=True, include_prompt=True, **changes):
    """Save it in `folder`, and return it as the oracle. `dense` has the outputs and activation of each such layer."""
    save_body(name, folder, **changes)
    torch.manual_seed(0)
    stages = [modules.Transformer(str(folder), max_seq_length=60), modules.Pooling(64, modes, include_prompt)]
    for outputs, activation in dense:
        inputs = stages[-1].get_embedding_dimension()
        stages.append(modules.Dense(inputs, outputs, bias=activation is not None, activation_function=activation))
    prompts = {"query": "the cat: ", "passage": "in 2: "}
    model = st.SentenceTransformer(modules=stages + [modules.Normalize()] * normalize, prompts=prompts)
    model.save(str(folder), create_model_card=False)
    return model


def tiny_reranker(name, folder, labels=1):
    save_body(name, folder, transformers.AutoModelForSequenceClassification, num_labels=labels)
    return st.CrossEncoder(str(folder))
