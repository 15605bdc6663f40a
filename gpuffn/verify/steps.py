"""The kernels of a model's step that work on the cache or on the logits, on random data of any size."""

from dataclasses import replace

import numpy as np

from gpuffn.checks import Array
from gpuffn.kernels.attention import record_attention
from gpuffn.kernels.delta_net import DeltaRule, RecurrentState, record_delta_net
from gpuffn.kernels.kv_cache import Heads, KVCache
from gpuffn.kernels.logits import EDIT_FIELDS, LOGPROB_FIELDS, record_edits, record_logprobs, record_masks
from gpuffn.kernels.operands import chunks, groups
from gpuffn.kernels.pooling import record_pooling
from gpuffn.kernels.positions import BLOCK, BlockTables, Place, Positions
from gpuffn.kernels.rotation import Angles, HeadNorms, record_rotation
from gpuffn.kernels.sampling import Sampling, filters_for, record_sampling
from gpuffn.kernels.threefry import derive_on_host, key_words
from gpuffn.runtime.device import Device
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, tensor, zeros
from gpuffn.verify import references
from gpuffn.verify.case import Case, checked, normal, require_close


def _words(device: Device, data: bytes, *shape: int) -> Tensor:
    return tensor(np.frombuffer(data, np.uint32).reshape(shape), device=device)


def _positions(device: Device, first: int, count: int, length: int, parts: int = 1) -> Positions:
    """Of one sequence, whose blocks are in reverse order."""
    places = tensor([(position, 0, 0, 1) for position in range(first, first + count)], "u32", device=device)
    tables = BlockTables(tensor(np.arange(groups(length, BLOCK))[::-1], "u32", device=device), tuple(range(parts)))
    return Positions(places, tensor([(0, count, 0, first)], "u32", device=device), length, count == 1, {None: tables})


def _with_an_image(first: int, count: int, looks_ahead: bool, on_grid: bool) -> list[Place]:
    """The places of some tokens, of which all but the first and the last are an image that is three tokens wide."""
    places = [Place(position) for position in range(first, first + count)]
    for offset in range(count - 2):
        place = Place(first + 1 + offset, in_image=True, ahead=count - 3 - offset if looks_ahead else 0)
        places[1 + offset] = place._replace(lag=offset, row=offset // 3, column=offset % 3) if on_grid else place
    return places


def _angles_of(places: list[Place], frequencies: Array, sections: tuple[int, ...] | None) -> Array:
    positions = np.array([[place.position - place.lag] * len(frequencies) for place in places])
    if sections:
        positions[:, 1 : 3 * sections[1] : 3] += [[place.row] for place in places]
        positions[:, 2 : 3 * sections[2] : 3] += [[place.column] for place in places]
    return np.asarray(positions * frequencies)


def attention(
    device: Device,
    heads: Heads,
    length: int,
    tokens: int,
    interleaved: bool = False,
    normed: bool = False,
    dtype: str = "f16",
    parts: int = 1,
    with_sinks: bool = False,
    precision: str = "exact",
    looks_ahead: bool = False,
    sections: tuple[int, ...] | None = None,
) -> Case:
    """The last `tokens` of a sequence of `length`. With `looks_ahead` or `sections`, most of them are an image."""
    frequencies = 1e4 ** -np.linspace(0, 1, heads.size // 2)
    inputs, weights = normal(length, heads.count + 2 * heads.kv_count, heads.size), 1 + normal(3, heads.size) / 8
    angles = Angles(device, [frequencies], length, interleaved, sections=sections)
    cache = KVCache(device, heads, dtype)
    cache.pages.per_part = min(cache.pages.per_part, groups(groups(length, BLOCK), parts))
    cache.pages.grow(groups(length, BLOCK))
    norms = HeadNorms(tensor(weights, device=device), 1e-6, False) if normed else None

    def operands(first: int, count: int) -> tuple[Tensor, Positions]:
        projections = tensor(inputs[first : first + count].reshape(count, -1), device=device)
        return projections, _positions(device, first, count, length, len(cache.pages.parts))

    for first, count in chunks(length - tokens, 256):
        with CommandRecorder(device) as recorder:
            record_rotation(recorder, *operands(first, count), heads, angles, cache, norms)
    q, k, v = np.split(inputs, [heads.count, heads.count + heads.kv_count], 1)
    if normed:
        q, k, v = references.normed(q) * weights[0], references.normed(k) * weights[1], v * weights[2]
    if interleaved:
        q, k = (np.concatenate([each[..., ::2], each[..., 1::2]], -1) for each in (q, k))
    recorder, sinks = CommandRecorder(device), 4 + normal(heads.count) if with_sinks else None
    given = None if sinks is None else tensor(sinks, device=device)
    projections, positions = operands(length - tokens, tokens)
    places = [Place(position) for position in range(length)]
    if looks_ahead or sections:
        places[-tokens:] = _with_an_image(length - tokens, tokens, looks_ahead, bool(sections))
        words = tensor([place.words(0, False) for place in places[-tokens:]], "u32", device=device)
        positions = replace(positions, tokens=words, has_images=True, looks_ahead=looks_ahead)
    output = record_attention(recorder, projections, positions, heads, angles, cache, norms, given, precision)
    last_seen = np.array([place.position + place.ahead for place in places[-tokens:]])
    expected = references.attention(q[-tokens:], k, v, _angles_of(places, frequencies, sections), last_seen, sinks)
    results = [(output, expected)]
    work = 2 * heads.count * heads.size * sum(range(length - tokens + 1, length + 1))
    tolerance = 1e-3 if dtype == "f16" else 3e-2  # a key may round the other way, and the reference has no 8-bit cache
    if precision == "fast":
        tolerance = max(tolerance, 3e-3)  # the queries and the weights are rounded to f16 too
    return checked(recorder, results, tolerance, nbytes=cache.pages.nbytes, multiply_adds=work)


def delta_net(device: Device, size: int = 8, tap_count: int = 3, tiled_heads: bool = False) -> Case:
    tokens, heads = 11, 2
    projections, taps = normal(tokens, 4 * size + 2 * heads), normal(4 * size, tap_count)
    rates, recorder = -np.abs(normal(2, heads)), CommandRecorder(device)
    rule = DeltaRule(1, heads, size, size, tiled_heads, *(tensor(each, device=device) for each in (taps, rates)))
    positions, state = (
        _positions(device, 0, tokens, tokens),
        RecurrentState(device, 4 * size * (tap_count - 1), heads * size * size),
    )
    for pages in state.pages:
        pages.grow(1)
    output = record_delta_net(recorder, tensor(projections, device=device), positions, rule, state)
    return checked(recorder, [(output, references.delta_net(projections, taps, rates, size))])


def pooling(device: Device, modes: tuple[str, ...]) -> Case:
    """Of a text of 3 tokens, and of one of 6 whose first is a prompt's."""
    x, recorder = normal(9, 67), CommandRecorder(device)
    texts = tensor([(0, 0, 3, 0), (3, 4, 9, 0)], "u32", device=device)

    def pooled(rows: Array, first: int) -> Array:
        weighted = np.average(rows, 0, first + 1 + np.arange(len(rows)))
        results = {"cls": rows[0], "lasttoken": rows[-1], "max": rows.max(0), "weightedmean": weighted}
        results |= {"mean": rows.mean(0), "mean_sqrt_len_tokens": rows.sum(0) / len(rows) ** 0.5}
        return np.concatenate([results[mode] for mode in modes])

    output = record_pooling(recorder, tensor(x, device=device), texts, modes)
    return checked(recorder, [(output, [pooled(x[:3], 0), pooled(x[4:], 1)])])


def sampling(device: Device, vocabulary: int, options: Sampling | None = None) -> Case:
    """Against the same Gumbel noise on the host. The default has top-k and top-p."""
    options, logits = options or Sampling(temperature=0.8, top_k=40, top_p=0.9, seed=5), normal(1, vocabulary)
    kept = np.argsort(-logits[0], kind="stable")[: options.top_k or None]
    expected = kept[0]
    if options.temperature:
        (key,) = derive_on_host(key_words(options.seed), np.zeros(1, np.uint32))
        words = derive_on_host(key, np.arange(vocabulary, dtype=np.uint32))
        noise = -np.log(-np.log(np.maximum(((words[:, 0] ^ words[:, 1]) >> 9) * 2.0**-23, 1e-38)))
        chances = references.softmax(logits[0, kept].astype(np.float64) / options.temperature)
        kept = kept[(np.cumsum(chances) - chances <= options.top_p) & (chances >= options.min_p * chances[0])]
        expected = kept[np.argmax(logits[0, kept] / options.temperature + noise[kept])]
    recorder, tokens = CommandRecorder(device), zeros(1, "u32", device=device)
    operands = tensor(logits, device=device), _words(device, options.words(0), 1, -1), tokens
    record_sampling(recorder, *operands, filters_for(device, vocabulary, [options]))
    return checked(recorder, [(tokens, [expected])], 0, nbytes=logits.nbytes)


def logits(device: Device) -> Case:
    """A penalty, a shift and a mask, and then the log-probabilities of what is left."""
    values, allowed, recorder = normal(1, 1031), np.arange(1056) % 3 > 0, CommandRecorder(device)
    row, results = tensor(values, device=device), zeros((1, 8), "u32", device=device)
    edits = np.array([(0, 7, 2.0, 9.0), (0, 1030, 1.0, 8.0)], EDIT_FIELDS)
    record_edits(recorder, row, _words(device, edits.tobytes(), 2, 4))
    record_masks(recorder, row, _words(device, np.packbits(allowed, bitorder="little").tobytes(), 1, -1))
    settings, token = _words(device, Sampling().words(0), 1, -1), tensor([5], "u32", device=device)
    record_logprobs(recorder, row, settings, token, results)
    expected = np.where(allowed[:1031], values[0], -np.inf)
    expected[[7, 1030]] = min(expected[7] / 2, expected[7] * 2) + 9, expected[1030] + 8
    tokens = [5, *np.argsort(-expected)[:3]]
    case = checked(recorder, [(results.span(0, 1), tokens[:1])], 0)
    (got,) = results.numpy().view(LOGPROB_FIELDS)
    require_close(got["token"], tokens, 0)
    require_close(got["logprob"], np.log(references.softmax(expected)[tokens]))
    return case
