"""The elementwise functions: values against NumPy in float64, and gradients against PyTorch."""

import ml_dtypes
import numpy as np
import pytest
import torch

import gpuffn as gf
from tests.support import portability
from tests.support.expressions import record_every_expression

TINY = np.finfo(np.float32).tiny
HUGE = np.finfo(np.float32).max
MAGNITUDES = [0, 1e-30, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 88.5, 89.2, 2**23 + 1, 2**24, 1e30, HUGE, np.inf, np.nan]
SPECIAL = np.concatenate([MAGNITUDES, np.negative(MAGNITUDES)]).astype(np.float32)
INTEGERS = np.array([0, 1, -1, 2, -2, 3, 7, -7, 31, 32, 33, 2**24 + 1, 2**31 - 1, -(2**31), -12345, 40], np.int32)
COUNT = 8192

# The most ulp by which each function may miss. WGSL allows a quotient 2.5, and a square root more.
UNARY = {
    **dict.fromkeys(["abs", "ceil", "floor", "negative", "positive", "round", "sign", "trunc"], 0),
    **dict.fromkeys(["real", "imag", "conj"], 0),
    **dict.fromkeys(["exp", "expm1", "log", "log1p", "log2", "log10", "reciprocal", "sqrt", "square"], 3),
    **dict.fromkeys(["sin", "cos", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"], 4),
    "tan": 6,
}
BINARY = {
    **dict.fromkeys(["copysign", "maximum", "minimum"], 0),
    **dict.fromkeys(["add", "subtract", "multiply", "remainder"], 0.5),
    **dict.fromkeys(["divide", "hypot", "atan2", "pow"], 4),
}
COMPARISONS = ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]
LOGICAL = ["logical_and", "logical_or", "logical_xor"]


def floats(rng):
    """Values of every size, those where the functions bend, and those beside 1 and beside multiples of π/2."""
    sizes = [
        2 ** rng.uniform(-126, 128, COUNT),
        2 ** rng.uniform(-12, 7, COUNT),
        rng.uniform(0, 2, COUNT),
        1 + rng.choice([-1, 1], COUNT) * 2 ** rng.uniform(-24, 0, COUNT),
        np.pi / 2 * np.round(2 ** rng.uniform(0, 20, COUNT)),
    ]
    return (np.concatenate(sizes) * rng.choice([-1, 1], len(sizes) * COUNT)).astype(np.float32)


def pairs(values):
    return [each.ravel() for each in np.meshgrid(values, values)]


def reference(name, *arrays):
    with np.errstate(all="ignore"):
        return getattr(np, name)(*arrays)


def ours(name, *arrays):
    return getattr(gf, name)(*map(gf.tensor, arrays)).numpy()


def assert_within_ulp(name, arrays, ulp, expected=None):
    """NaN, infinities and the signs of zeros must be exact. A GPU may flush a subnormal result to zero."""
    got = ours(name, *arrays)
    expected = reference(name, *(each.astype(float) for each in arrays)) if expected is None else expected
    with np.errstate(all="ignore"):
        rounded = expected.astype(np.float32)
        errors = np.abs(got - expected) / 2.0 ** (np.frexp(rounded)[1] - 24)
    is_right = np.where(np.isfinite(rounded) & (rounded != 0), errors <= ulp, got == rounded)
    is_right |= (expected != 0) & (np.abs(expected) < TINY) & (np.abs(got) <= TINY)
    if name not in ("maximum", "minimum", "sign"):  # The standard leaves the sign of their zeros open.
        is_right &= np.signbit(got) == np.signbit(expected)
    is_right |= np.isnan(got) & np.isnan(expected)
    assert got.dtype == np.float32
    assert is_right.all(), np.stack([*arrays, got, expected, errors], 1)[~is_right][:8]


@pytest.mark.parametrize("name", UNARY)
def test_functions_of_one_float(name, rng):
    assert_within_ulp(name, [np.concatenate([SPECIAL, floats(rng), np.float32([7.729179e28, 1e10])])], UNARY[name])


@pytest.mark.parametrize("name", BINARY)
def test_functions_of_two_floats(name, rng):
    arrays = [np.concatenate([special, rng.permutation(floats(rng))]) for special in pairs(SPECIAL)]
    assert_within_ulp(name, arrays, BINARY[name])


def test_powers_near_the_ends_of_the_range(rng):
    base = np.abs(floats(rng))
    base[base == 1] = 2
    exponent = rng.uniform(-87, 88, base.size) / np.log(base)
    assert_within_ulp("pow", [base, exponent.astype(np.float32)], BINARY["pow"])


def test_results_that_a_float_holds_are_exact():
    counts = np.arange(12, dtype=np.float32) % 11
    tens = 10**counts
    assert ours("log10", tens).tolist() == counts.tolist()
    assert ours("log2", 2 ** (counts * 20 - 100)).tolist() == (counts * 20 - 100).tolist()
    base, exponent = pairs(counts[:8])
    assert ours("pow", -base, exponent).tolist() == ((-base.astype(float)) ** exponent).tolist()


def test_floor_divide(rng):
    x1, x2 = (np.concatenate([special, rng.permutation(floats(rng))]) for special in pairs(SPECIAL))
    # With an infinity the standard prefers the floor of the quotient to Python's result, which NumPy gives.
    expected = np.where(
        np.isinf(x1) | np.isinf(x2),
        np.floor(reference("divide", x1, x2)),
        reference("floor_divide", x1.astype(float), x2.astype(float)),
    )
    assert_within_ulp("floor_divide", [x1, x2], 2, expected)
    is_whole = np.abs(expected) <= 2**24
    np.testing.assert_array_equal(ours("floor_divide", x1, x2)[is_whole], expected[is_whole])


def test_logaddexp(rng):
    """Its two terms may cancel, so near 0 only the absolute error is small."""
    arrays = [np.concatenate([special, rng.permutation(floats(rng))]) for special in pairs(SPECIAL)]
    expected = reference("logaddexp", *(each.astype(float) for each in arrays))
    np.testing.assert_allclose(ours("logaddexp", *arrays), expected, rtol=3e-7, atol=2e-7)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_nextafter_steps_in_the_dtype_of_its_operands(dtype):
    with np.errstate(over="ignore"):
        x1, x2 = pairs(SPECIAL.astype(dtype))
    got = ours("nextafter", x1, x2)
    # NumPy's f16 keeps the first of two zeros, and the standard takes the second.
    expected = np.where(x1 == x2, x2, reference("nextafter", x1, x2))
    is_nan = np.isnan(expected)
    assert np.isnan(got).tolist() == is_nan.tolist()
    assert got[~is_nan].tobytes() == expected[~is_nan].tobytes()


def test_tests_of_floats():
    for name in [*COMPARISONS, *LOGICAL]:
        np.testing.assert_array_equal(ours(name, *pairs(SPECIAL)), reference(name, *pairs(SPECIAL)), name, strict=True)
    for name in ["isnan", "isinf", "isfinite", "signbit", "logical_not"]:
        values = np.tile(SPECIAL, 2)
        np.testing.assert_array_equal(ours(name, values), reference(name, values), name, strict=True)


@pytest.mark.parametrize("dtypes", [("i4", "i4"), ("u4", "u4"), ("u4", "i4")], ids=" and ".join)
def test_functions_of_two_integers(dtypes):
    """NumPy computes a mix in 64 bits, and ours is the lower half of that."""
    arrays = [each.astype(dtype) for each, dtype in zip(pairs(INTEGERS), dtypes, strict=True)]
    names = ["floor_divide", "remainder", "bitwise_right_shift", "maximum", "less"]
    if dtypes == ("i4", "i4"):
        names += ["add", "subtract", "multiply", "minimum", "equal", "greater_equal", "logical_xor"]
        names += ["bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_left_shift"]
    for name in names:
        expected = reference(name, *arrays)
        expected = expected.astype(np.int32) if expected.dtype == np.int64 else expected
        np.testing.assert_array_equal(ours(name, *arrays), expected, name, strict=True)


def test_functions_of_one_integer():
    for name in ["abs", "negative", "sign", "square", "floor", "bitwise_invert"]:
        for values in (INTEGERS, INTEGERS.astype(np.uint32)):
            np.testing.assert_array_equal(ours(name, values), reference(name, values), name, strict=True)


def test_powers_of_integers():
    base, exponent = pairs(INTEGERS)
    np.testing.assert_array_equal(ours("pow", base, exponent), torch.tensor(base) ** torch.tensor(exponent))


def test_bools_stay_bools_where_the_result_is_0_or_1():
    first, second = pairs(np.array([False, True]))
    for name in ["multiply", "maximum", "minimum", "bitwise_and", "bitwise_or", "bitwise_xor", *LOGICAL]:
        np.testing.assert_array_equal(ours(name, first, second), reference(name, first, second), name, strict=True)
    mask = gf.tensor(first)
    np.testing.assert_array_equal(~mask, ~first, strict=True)
    np.testing.assert_array_equal(mask ^ True, ~first, strict=True)
    np.testing.assert_array_equal(gf.where(second, mask, True), np.where(second, first, True), strict=True)
    counts = first.astype(np.int32)
    np.testing.assert_array_equal(mask + mask, 2 * counts, strict=True)
    np.testing.assert_array_equal(mask * 1, counts, strict=True)


def test_a_number_is_compared_in_the_dtype_of_the_tensor():
    for dtype in ("f32", "f16", "bf16"):
        assert (gf.tensor([0.1], dtype) == 0.1).item()


def test_clip_without_bounds_is_a_copy():
    x = gf.tensor([1.0, 2.0])
    gf.clip(x).write([0.0, 0.0])
    assert x.numpy().tolist() == [1, 2]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: gf.ones(2) & 1, "bitwise_and needs bools or integers of 32 bits, got f32 and 1"),
        (lambda: ~gf.ones(2), "bitwise_invert needs bools or integers"),
        (lambda: gf.tensor([1]) << 0.5, "got i32 and 0.5"),
        (lambda: gf.tensor([1]) ** np.int64(-1), "must not be negative"),
        (lambda: gf.tensor([1.0]) + 10**400, "x2 must fit a float"),
        (lambda: gf.hypot(gf.ones(2), gf.ones(3)), "broadcast"),
        (lambda: gf.tan("one"), "^x "),
    ],
)
def test_bad_operands_are_refused(call, words):
    with pytest.raises(gf.Error, match=words):
        call()


def assert_slopes(name, arrays, theirs=None):
    """Each element's gradient is checked relative to its own size."""
    inputs = [gf.tensor(each) for each in arrays]
    oracle_inputs = [torch.tensor(each.astype(float), requires_grad=True) for each in arrays]
    _, grads = gf.value_and_grad(lambda: getattr(gf, name)(*inputs).sum(), inputs)
    expected = torch.autograd.grad((theirs or getattr(torch, name))(*oracle_inputs).sum(), oracle_inputs)
    for got, wanted in zip(grads, expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-30)


POINTS = np.array([-7.25, -2, -1, -0.999, -0.3, -1e-4, 0, 1e-4, 0.3, 0.5, 0.999, 1, 1.001, 2, 3.5, 7], np.float32)


@pytest.mark.parametrize("name", [name for name in UNARY if name != "imag"])
def test_gradients_of_one_float(name):
    assert_slopes(name, [POINTS])


@pytest.mark.parametrize("name", [*BINARY, "logaddexp", "nextafter", "floor_divide"])
def test_gradients_of_two_floats(name):
    x1, x2 = pairs(POINTS)
    if name in ("divide", "remainder", "floor_divide"):
        x2[x2 == 0] = 4
    # PyTorch has the gradient of // only under this name.
    theirs = (lambda a, b: torch.div(a, b, rounding_mode="floor")) if name == "floor_divide" else None
    assert_slopes(name, [x1, x2], theirs)


def test_only_what_a_slope_reads_must_keep_its_values():
    x = gf.tensor([1.0, 2.0])

    def loss(function):
        y = x + 1
        result = function(y).sum()
        y *= 3
        return result

    assert gf.value_and_grad(lambda: loss(lambda y: y * 2), [x])[1][0].numpy().tolist() == [2, 2]


def test_a_graph_replays_on_new_values():
    x = gf.tensor([1.0, 2.0])
    with gf.CommandRecorder() as recorder:
        y = gf.where((x > 1) & ~gf.isinf(x), x % 2, -x)
        graph = recorder.capture()
    x.write([7.5, np.inf])
    graph.replay()
    assert y.numpy().tolist() == [1.5, -np.inf]


def test_a_sum_compiles_no_library():
    with gf.CommandRecorder() as recorder:
        gf.tensor([1.0]) + gf.tensor([1.0])
        (shader,) = gf.Kernel.used_in(recorder)
    assert "fn is_nan" not in shader.wgsl


def test_tint_accepts_every_expression():
    with gf.CommandRecorder() as recorder:
        record_every_expression(recorder)
        shaders = gf.Kernel.used_in(recorder)
        recorder.abort()
    for shader in shaders:
        portability.check(shader.wgsl)
