"""One known answer for each family of the kernels behind the tensor ops. Each is small, and compiles few shaders."""

from functools import partial

import numpy as np

from gpuffn.checks import Array
from gpuffn.kernels.batched_matmul import record_batched_matmul
from gpuffn.kernels.convolution import Slide, record_convolution
from gpuffn.kernels.gate import record_gate_backward
from gpuffn.kernels.losses import record_cross_entropy, record_cross_entropy_backward, record_mse_loss
from gpuffn.kernels.matmul import record_long_matmul
from gpuffn.kernels.normalize import record_normalize
from gpuffn.kernels.reduce import record_reduce
from gpuffn.kernels.resample import Taps, record_resample
from gpuffn.kernels.rnn.layer import Direction, record_layer
from gpuffn.kernels.rnn.order import PackedOrder
from gpuffn.kernels.rnn.recurrence import GATES
from gpuffn.kernels.rprop import record_rprop_step
from gpuffn.kernels.scan import record_scan
from gpuffn.kernels.search import record_search
from gpuffn.kernels.sort import record_sort
from gpuffn.kernels.threefry import derive_on_host, key_words, record_draw
from gpuffn.runtime.device import Device
from gpuffn.runtime.elementwise import record_elementwise
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, tensor, zeros
from gpuffn.runtime.weight import Strided
from gpuffn.verify import references
from gpuffn.verify.case import Case, checked, normal
from gpuffn.verify.use import FamilyUse


def _uploaded(device: Device, *arrays: Array) -> list[Tensor]:
    return [tensor(array, device=device) for array in arrays]


def _elementwise(device: Device) -> Case:
    x, y = normal(2, 7, 67)
    recorder = CommandRecorder(device)
    output = recorder.empty(x.shape)
    record_elementwise(recorder, "check", "exponential(a) * b + c", [*_uploaded(device, x, y), 0.5], output)
    return checked(recorder, [(output, np.exp(x) * y + 0.5)])


def _reductions(device: Device) -> Case:
    """Down short columns, and along rows that take more than one pass."""
    recorder = CommandRecorder(device)
    results = []
    for x, axis in [(normal(301, 5), 0), (normal(2, 40_001), 1)]:
        total = record_reduce(recorder, "sum", tensor(x, device=device), [axis])
        results.append((total.span(0, total.size), x.sum(axis, np.float64)))
    return checked(recorder, results)


def _softmax(device: Device) -> Case:
    x = normal(3, 576)
    recorder = CommandRecorder(device)
    output = record_normalize(recorder, "softmax", tensor(x, device=device), recorder.empty(x.shape))
    return checked(recorder, [(output, references.softmax(x))])


def _scan(device: Device) -> Case:
    x = normal(3, 2501, 1)
    recorder = CommandRecorder(device)
    return checked(recorder, [(record_scan(recorder, "sum", tensor(x, device=device)), x.cumsum(1, np.float64))])


def _sort(device: Device) -> Case:
    x = normal(3, 301)
    recorder = CommandRecorder(device)
    values, indices = record_sort(recorder, tensor(x, device=device), False)
    return checked(recorder, [(values, np.sort(x)), (indices, np.argsort(x, kind="stable"))], 0)


def _search(device: Device) -> Case:
    table = np.sort(normal(301))
    queries = normal(67)
    keys, wanted = _uploaded(device, table, queries)
    recorder = CommandRecorder(device)
    places = record_search(recorder, keys, wanted, recorder.empty(queries.shape, "i32"), counts_equal=False)
    return checked(recorder, [(places, np.searchsorted(table, queries))], 0)


def _batched_product(device: Device) -> Case:
    """A GPU has one schedule for a square result, and another for a thin one."""
    recorder = CommandRecorder(device)
    results = []
    for x, y in [(normal(2, 39, 37), normal(2, 37, 41)), (normal(2, 1, 301), normal(2, 301, 41))]:
        expected = x.astype(np.float64) @ y
        left, right = _uploaded(device, x, y)
        results.append((record_batched_matmul(recorder, left, right, recorder.empty(expected.shape)), expected))
    return checked(recorder, results)


def _long_product(device: Device) -> Case:
    x = normal(39, 64)
    y = normal(64, 41)
    left, right = map(Strided.of, _uploaded(device, x, y))
    recorder = CommandRecorder(device)
    output = record_long_matmul(recorder, left, right.T, recorder.empty((39, 41)), "product")
    return checked(recorder, [(output, x.astype(np.float64) @ y)])


def _gate_gradient(device: Device) -> Case:
    grad, gates, ups = normal(3, 301)
    slopes = references.sigmoid(gates) * (1 + gates - references.silu(gates))
    grad_output, gate, up = _uploaded(device, grad, gates, ups)
    recorder = CommandRecorder(device)
    grad_gate, grad_up = record_gate_backward(recorder, grad_output, gate, up, "silu")
    return checked(recorder, [(grad_gate, grad * ups * slopes), (grad_up, grad * references.silu(gates))])


def _convolution(device: Device) -> Case:
    """One group of 3 × 3 filters, with a padding of 1."""
    x = normal(5, 2, 9, 11)
    weight = normal(19, 5, 3, 3)
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    expected = np.einsum("cnyxij,fcij->fnyx", windows, weight)[None]
    images, filters = _uploaded(device, x[None], weight[None])
    recorder = CommandRecorder(device)
    output = recorder.empty(expected.shape)
    record_convolution(recorder, "conv", images, filters, output, [Slide(1, 1, -1)] * 2)
    return checked(recorder, [(output, expected)])


def _resampling(device: Device) -> Case:
    x = normal(3, 10, 7)
    taps = Taps(np.arange(10).reshape(5, 2), normal(5, 2))
    expected = (x[:, taps.rows] * taps.weights[..., None]).sum(2)
    recorder = CommandRecorder(device)
    output = recorder.empty(expected.shape)
    record_resample(recorder, "sum", tensor(x, device=device), taps, output)
    return checked(recorder, [(output, expected)])


def _recurrence(kind: str, device: Device) -> Case:
    x = normal(3, 5, 9)
    steps, batch, features = x.shape
    size = 21
    width = GATES[kind] * size
    b_ih, b_hh = normal(2, width)
    w_ih = normal(width, features) / 3
    w_hh = normal(width, size) / 5
    weights = {"weight_ih_l0": w_ih, "weight_hh_l0": w_hh, "bias_ih_l0": b_ih, "bias_hh_l0": b_hh}
    expected = references.recurrent(kind.upper(), weights, x).reshape(-1, size)

    input_weight, hidden_weight, input_bias, hidden_bias = _uploaded(device, *weights.values())
    direction = Direction(Strided.of(input_weight), Strided.of(hidden_weight), input_bias, hidden_bias)
    order = PackedOrder(device, np.full(batch, steps), 1)
    initial = [zeros((1, batch, size), device=device)] * (2 if kind == "lstm" else 1)
    recorder = CommandRecorder(device)
    done = record_layer(recorder, kind, order, [direction], tensor(x.reshape(-1, features), device=device), initial)
    return checked(recorder, [(done.output(recorder), expected)])


def _cross_entropy(device: Device) -> Case:
    logits = normal(70, 37)
    rows = np.arange(70)
    labels = rows % 37
    chances = references.softmax(logits.astype(np.float64))
    recorder = CommandRecorder(device)
    loss, counted, scored_rows = record_cross_entropy(recorder, logits, labels)
    grad = record_cross_entropy_backward(recorder, scored_rows, counted)
    expected_loss = -np.log(chances[rows, labels]).mean()
    return checked(recorder, [(loss, expected_loss), (grad, (chances - np.eye(37)[labels]) / 70)])


def _squared_error(device: Device) -> Case:
    x, target = normal(2, 70, 37)
    recorder = CommandRecorder(device)
    loss, grad = record_mse_loss(recorder, x, target)
    return checked(recorder, [(loss, np.mean((x - target) ** 2)), (grad, 2 * (x - target) / x.size)])


def rprop(device: Device, count: int) -> Case:
    values, grad, previous = normal(3, count)
    agreement = np.sign(grad * previous)
    counted = np.where(agreement < 0, 0, grad)
    step = np.select([agreement < 0, agreement > 0], [0.5, 1.2], 1.0)
    params, prev_grad, step_size = _uploaded(device, values, previous, np.ones(count, np.float32))
    recorder = CommandRecorder(device)
    record_rprop_step(recorder, params, grad, prev_grad, step_size)
    results = [(params, values - np.sign(counted) * step), (prev_grad, counted), (step_size, step)]
    return checked(recorder, results, nbytes=7 * values.nbytes)


def random_bits(device: Device, count: int) -> Case:
    key = key_words(1701)
    words = derive_on_host(key, np.arange(count, dtype=np.uint32))
    recorder = CommandRecorder(device)
    bits = record_draw(recorder, "bits", key, count)
    return checked(recorder, [(bits, words[:, 0] ^ words[:, 1])], 0, nbytes=4 * count)


ELEMENTWISE = FamilyUse("elementwise ops", _elementwise)
REDUCTIONS = FamilyUse("reductions", _reductions)
SOFTMAX = FamilyUse("softmax", _softmax)
SCANS = FamilyUse("running sums", _scan)
SORTING = FamilyUse("sorting", _sort)
SEARCH = FamilyUse("searching", _search)
BATCHED_PRODUCT = FamilyUse("batched products", _batched_product)
LONG_PRODUCT = FamilyUse("products of large tensors", _long_product)
GATE_GRADIENT = FamilyUse("the gradient of a gate", _gate_gradient)
CONVOLUTION = FamilyUse("convolution", _convolution)
RESAMPLING = FamilyUse("pooling and interpolation", _resampling)
CROSS_ENTROPY = FamilyUse("cross-entropy", _cross_entropy)
SQUARED_ERROR = FamilyUse("the squared error", _squared_error)
RPROP_STEP = FamilyUse("a step of Rprop", partial(rprop, count=1031))
THREEFRY = FamilyUse("Threefry", partial(random_bits, count=1031))
RECURRENCE = {
    kind: FamilyUse(f"a recurrent layer, {kind}", partial(_recurrence, kind)) for kind in ("tanh", "lstm", "gru")
}
RECURRENCE["relu"] = RECURRENCE["tanh"]
