"""Shaders that are only compiled. Those that other tests run are checked as they are composed; see conftest.py."""

import itertools

import pytest

import gpuffn as gf
from gpuffn.bench import ceilings
from gpuffn.formats.table import FORMATS
from gpuffn.kernels import (
    attention,
    batched_matmul,
    convolution,
    convolution_schedules,
    delta_net,
    dense,
    embedding,
    experts_backward,
    experts_routing,
    flash_attention,
    gate,
    gather,
    logits,
    lora,
    lora_bank,
    losses,
    matmul_kernels,
    normalize,
    pooling,
    reduce,
    resample,
    rmsnorm,
    rope,
    rotation,
    rprop,
    sampling,
    scan,
    search,
    sort,
    threefry,
    transposed,
)
from gpuffn.kernels.attention_schedules import Schedule as AttentionSchedule
from gpuffn.kernels.dense_schedules import Tile
from gpuffn.kernels.optim import clipping, update
from gpuffn.kernels.problem import Schedule
from gpuffn.kernels.rnn import persistent, recurrence, steps
from gpuffn.runtime import probes, repacking
from gpuffn.runtime.adapter_info import MatrixUnits
from gpuffn.runtime.binding_layout import BindingLayout
from gpuffn.runtime.paths import SHADERS
from tests.support import portability

WEIGHTS = [
    BindingLayout("strided", "f32"),
    BindingLayout("strided", "f16", quads=True),
    *(BindingLayout("packed", name, format=format) for name, format in FORMATS.items()),
]
BOTH = False, True
REDUCTIONS = [("sum", "f16"), ("min", "i32"), ("argmin", "u32"), ("all", "bf16"), ("moments", "f32", False)]
REDUCTIONS += [("argmax", "f32", True, True)]
MATRIX_UNITS = [
    MatrixUnits(16, 16, 16, 32),
    MatrixUnits(16, 8, 8, 32),
    MatrixUnits(8, 16, 16, 16),
    MatrixUnits(8, 8, 16, 8),
]
SCHEDULES = [
    *(
        Schedule("software", 8, rows, tokens, "mantissa", subgroups=subgroups)
        for rows, tokens in [(4, 1), (16, 1), (2, 2), (4, 4), (8, 8), (4, 16)]
        for subgroups in BOTH
    ),
    *(
        Schedule("vector", 256, rows, tokens, unpacking, 32, subgroups, span=32)
        for rows, tokens, unpacking in [(4, 1, "convert"), (1, 2, "half"), (2, 4, "mantissa"), (4, 8, "convert")]
        for subgroups in BOTH
    ),
    *(Schedule("tiled", 256, 4, tokens, "convert", lanes) for lanes, tokens in [(8, 4), (16, 8), (32, 2)]),
    *(
        Schedule("tiled_int8", 256, rows, tokens, "convert", 16, activations="int8")
        for rows, tokens in [(4, 4), (2, 1)]
    ),
    *(Schedule("vector_integers", 256, 2, 8, "convert", 8, span=16, activations=kind) for kind in ("int8", "int16")),
    *(
        Schedule("matrix", 256, 64, tokens, "convert", span=span, activations="f16", matrix_units=units)
        for units, tokens, span in zip(MATRIX_UNITS, (128, 16, 64, 32), (2, 2, 1, 2), strict=True)
    ),
]


def combinations(**axes):
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def variant(kernel, present=(), half=False, quads=True, weights=WEIGHTS[0], **template):
    """Its layouts and its template variables."""
    if kernel is repacking.REPACK:
        return repacking.REPACK_LAYOUTS, template
    layouts = {}
    for name, binding in kernel.bindings.items():
        if binding.optional and name not in present:
            layouts[name] = None
        elif isinstance(binding, gf.Weights):
            layouts[name] = weights
        else:
            dtype = ("f16" if half else "f32") if binding.dtype == "float" else binding.dtype
            layouts[name] = BindingLayout("tensor", dtype, binding.writes, binding.quads and quads)
    return layouts, template | {"quads": quads}


def compose(kernel, *present, **options):
    assert "@compute" in kernel.compose(*variant(kernel, *present, **options))


def compose_product(schedule, weights, slots=1, gated=False, extras=(), **options):
    names = ("w0", "w1", "w2")[: 2 if gated else slots]
    template = {
        "activation": "silu" if gated else None,
        "soft_limit": False,
        "accumulate": False,
        "aligned": True,
    } | options
    products = (names,) if gated else tuple((name,) for name in names)
    if not gated and schedule.shader in ("tiled", "tiled_int8", "matrix"):
        schedule = schedule._replace(rows=2 * schedule.rows)
    template |= {"products": products, "gated": gated, **schedule.template}
    ends = () if "partials" in extras else ("output",)
    compose(
        matmul_kernels.KERNELS[schedule.shader, "routes" in extras],
        (*names, *extras, *ends),
        weights=weights,
        **template,
    )


@pytest.mark.parametrize("schedule", SCHEDULES, ids=str)
def test_each_schedule_with_each_dtype_and_each_option(schedule):
    for weights in WEIGHTS:
        if not schedule.activations.startswith("int") or (weights.format and weights.format.suits_int8):
            compose_product(schedule, weights)
    options = [
        {"slots": 3, "extras": ["norm_weight", "bias"]},
        {"extras": ["residual"], "accumulate": True, "soft_limit": True},
    ]
    options += [{"extras": ["multiplier"], "activation": name} for name in ("sigmoid", "gelu_erf")]
    norms = [], ["norm_weight"], ["norm_weight", "inv_rms"]
    options += [
        {"gated": True, "extras": norm, "aligned": not half, "half": half, "quads": not half}
        for norm in norms
        for half in BOTH
    ]
    options += [{"gated": True, "extras": ["routes", "bias"], "activation": "clamped_swiglu"}, {"extras": ["routes"]}]
    options += [{"gated": gated, "extras": ["partials"]} for gated in BOTH if schedule.shader in ("tiled", "matrix")]
    for each in options:
        compose_product(schedule, WEIGHTS[6], **each)
    if schedule.shader in ("tiled", "matrix"):
        compose_product(schedule._replace(transposed=True), WEIGHTS[6], accumulate=True)
        compose_product(schedule._replace(transposed=True), WEIGHTS[6], extras=["routes"], accumulate=True)


def recurrent_variants():
    for kind, is_backward in itertools.product(recurrence.GATES, BOTH):
        cell = recurrence.cell_template(kind, is_backward)
        extras = {"lstm": ["cells", "grad_cells"], "gru": ["cells", "hidden", "grad_recurrent"]}.get(kind, [])
        alone = {"size": 8, "lanes": 1, "units": 1, "aligned": False, "present": [*extras, "w1"]}
        team = {"size": 128, "lanes": 16, "units": 4 if cell["unit_rows"] == 1 else 1, "aligned": True}
        for options in (alone, alone | team, alone | team | {"aligned": False, "present": extras}):
            yield steps.STEP[is_backward], cell | options
        yield steps.AFTER_PRODUCT[is_backward], cell | {"present": extras}
        shape = 70 * cell["gate_count"], 70  # an RNN's fits the registers, and an LSTM's does not
        shares = persistent.share_out(shape[::-1] if is_backward else shape, 256, 4)
        yield persistent.PERSISTENT[is_backward], cell | {"present": extras, "shares": shares, "size": 70}
    for weights in [*WEIGHTS, WEIGHTS[0]._replace(quads=True)]:
        team = {"size": 128, "lanes": 16, "units": 1, "aligned": True, "weights": weights}
        yield steps.STEP[False], recurrence.cell_template("tanh", False) | team
    for weights in WEIGHTS[:7:3]:
        yield persistent.ARRANGE, {"shares": shares, "weights": weights}


def other_variants():
    rows, floats = {"teams": BOTH, "quads": BOTH, "half": BOTH}, {"half": BOTH}
    norms = [["inv_rms"], ["inv_rms", "pre_residual", "output"]]
    norms += [
        ["weight", "output", *more] for more in ([], ["residual"], ["pre_residual"], ["residual", "pre_residual"])
    ]
    roundings = [[], ["norm_weight"], ["norm_weight", "inv_rms"]]
    walks = [{"teams": False, "size": 64}, {"teams": True, "size": 256}]
    head = {"head_size": 6, "padded_size": 8}
    ending = {"activation": ["silu"], "soft_limit": [False], "accumulate": [False]}
    draws = [
        ("bits", ["words"]),
        ("bernoulli", ["words"]),
        ("bernoulli", ["words", "operand"]),
        ("uniform", ["floats"]),
    ]
    draws += [("normal", ["floats"]), ("dropout", ["floats", "operand"])]
    table = {
        rmsnorm.RMSNORM: combinations(**rows, present=norms),
        rmsnorm.RMSNORM_BACKWARD: combinations(**rows, block_rows=[4], present=[["weight"], ["centers", "bias_sums"]]),
        losses.CROSS_ENTROPY: combinations(**floats),
        losses.CROSS_ENTROPY_BACKWARD: [
            walk | each for walk in walks for each in combinations(**floats, present=[[], ["grad_loss"]])
        ],
        lora.LORA: combinations(
            quads=[True], present=[[], ["norm_weight", "bias"], ["tiles"], ["tiles", "norm_weight", "bias"]]
        ),
        lora_bank.DOWN: combinations(quads=[True], tile_tokens=[1, 8], aligned=BOTH, present=[[], ["norm_weight"]]),
        lora_bank.UP: combinations(quads=[True], tile_tokens=[1, 8], present=[[], ["bias"]]),
        repacking.REPACK: combinations(format=FORMATS.values()),
        transposed.TRANSPOSED: combinations(weights=WEIGHTS[1:], quads=[True], accumulate=[True]),
        embedding.EMBEDDING: combinations(weights=WEIGHTS[1:], present=[[], ["drawn"]]),
        matmul_kernels.TO_INTEGERS: combinations(aligned=BOTH, present=roundings, activations=["int8", "int16"]),
        matmul_kernels.TO_HALVES: combinations(aligned=BOTH, present=roundings),
        matmul_kernels.REDUCE: combinations(
            **ending, gated=BOTH, present=[["output"], ["output", "inv_rms", "residual"]]
        ),
        delta_net.CONVOLUTION: combinations(taps=[2, 4, 16], loads=[1, 8]),
        delta_net.RULE: combinations(key_size=[4, 36], tiled_heads=[True], lanes=[1, 2], subgroups=BOTH),
        gate.GATE: combinations(**floats, activation=["silu", "gelu"], present=[[], ["grad_output", "grad_up"]]),
        gather.gather_kernel("f32", "f32"): [
            {"add": True, "missing": None, "batched": False},
            {"add": False, "missing": "nan()", "batched": True},
        ],
        experts_routing.ROUTE: combinations(experts=[32], size=[128], present=[[], ["scales"]]),
        experts_routing.ROUTE_BACKWARD: combinations(renormalize=BOTH),
        experts_backward.GATING_BACKWARD: [
            *combinations(activation=["silu", "gelu", "gelu_erf", "sigmoid"]),
            {"activation": "clamped_swiglu", "present": ["gate_up_bias", "down_bias", "grad_output"]},
        ],
        transposed.ROUTED_TRANSPOSED: combinations(weights=[WEIGHTS[6]], accumulate=[True], present=[["routes"]]),
        experts_routing.MIX: combinations(present=[[], ["places", "shared_output", "shared_gate", "residual"]]),
        pooling.POOL: combinations(mode=["max", "weightedmean", "lasttoken"]),
        attention.COMBINE: combinations(present=[[], ["sinks"]]),
        sort.MERGE: combinations(present=[[], ["indices"]]),
        sort.SORT: combinations(present=[[], ["indices", "row_starts", "block_starts"]]),
        sort.SELECT: [sort.SELECT_TEMPLATE | {"present": present} for present in ([], ["indices"])],
        **{
            reduce.reduce_kernel(reduction): [reduction.template | each for each in walks]
            for reduction in itertools.starmap(reduce.Reduction, REDUCTIONS)
        },
        **{
            scan.scan_kernel(dtype): [
                {"kind": kind, "type": dtype, "present": present} | each
                for present in (["totals"], ["output"], ["carries", "output"])
                for each in walks
            ]
            for kind, dtype in [("sum", "i32"), ("prod", "f32")]
        },
        search.SEARCH: combinations(present=[[], ["queries"]]),
        batched_matmul.batched_kernel("f16", "i32", "f32"): combinations(type=["f32"], accumulate=BOTH),
        normalize.NORMALIZE: [
            *combinations(teams=BOTH, quads=BOTH, kind=["softmax", "log_softmax"]),
            *combinations(teams=BOTH, quads=BOTH, kind=["layer_norm"], present=[["weight", "bias"]]),
        ],
        gather.scatter_kernel("f32", "f32"): combinations(adds=BOTH, batched=BOTH, present=[[], ["order"]]),
        gather.scatter_kernel("bf16", "bf16"): combinations(adds=[False], batched=[False]),
        convolution.KERNELS["direct"]: combinations(pixels=[4, 9]),
        convolution.KERNELS["narrow"]: combinations(features=convolution_schedules.NARROW_FEATURES),
        convolution.KERNELS["software"]: [convolution_schedules.SOFTWARE_TEMPLATE],
        convolution.KERNELS["tiled"]: [
            Schedule("tiled", 256, 8, tokens, "convert", 16).template | convolution_schedules.TILED_TEMPLATE
            for tokens in (2, 4)
        ],
        **{kernel: [{"kind": kind}] for kind, kernel in resample.KERNELS.items()},
        rope.ROPE: combinations(**floats),
        rprop.RPROP: combinations(**floats, quads=BOTH),
        **{
            update.update_kernel(2, packed): [{"rule": "sgd", "arrays": 1, "slots": 2, "packed": packed, "half": True}]
            for packed in BOTH
        },
        clipping.squares_kernel(2): combinations(slots=[2], present=[[], ["copies"]]),
        clipping.SCALE: combinations(present=[[], ["input"]]),
        sampling.SURVEY: combinations(weigh=BOTH),
        sampling.TALLY: combinations(present=[[], ["peaks"], ["earlier"], ["peaks", "earlier"]]),
        sampling.DRAW: combinations(present=[[], ["earlier"]]),
        threefry.DRAW: [{"kind": kind, "present": present} for kind, present in draws],
    }
    plain = [
        experts_routing.GROUP,
        sort.DIGITS,
        losses.SQUARED_ERROR,
        clipping.NORM,
        logits.EDIT,
        logits.MASK,
        logits.LOGPROBS,
        logits.LOGPROBS_MERGE,
        sampling.WHOLE,
        sampling.FINISH,
        threefry.THREEFRY,
    ]
    plain += [probes.SUBGROUP_SIZE, ceilings.READ, ceilings.READ_SOFTWARE, ceilings.MULTIPLY_ADD, ceilings.COPY]
    table |= dict.fromkeys(plain, combinations(**floats))
    for dtype, kernel in rotation.ROTATE.items():
        table[kernel] = [
            head | {"cache_dtype": dtype, "teams": teams, "interleaved": teams, "present": present}
            for teams in BOTH
            for present in ([], ["norm_weights"])
        ]
        table[kernel][0]["sections"] = (2, 1, 1)
    for (shader, source), kernel in attention.ATTEND.items():
        options = head | {"cache_dtype": source.replace("fused", "f16"), "interleaved": False, "queries": 8, "keys": 1}
        wide = {"queries": 32, "keys": 3} if shader == "tiled" and source != "fused" else {}
        options["units"] = None
        if shader == "matrix":
            options |= AttentionSchedule(shader, 32, 1, 1, matrix_units=MATRIX_UNITS[0]).template
            wide = AttentionSchedule(shader, 16, 1, 1, matrix_units=MATRIX_UNITS[2]).template
        table[kernel] = [
            options | {"in_passes": False, "present": ["output"]},
            options | wide | {"in_passes": source != "fused", "present": ["partials", "norm_weights"]},
        ]
        if source != "fused":
            table[kernel][1]["looks_ahead"] = True
    ending = {"activation": "silu", "gated": False, "soft_limit": True, "accumulate": True}
    ending["present"] = ["output", "bias", "multiplier", "residual"]
    readings = {"left_reading": dense.Reading(False, True), "right_reading": dense.Reading(True, False)}
    table[dense.KERNELS["tiled"]] = [ending | readings | {"tile": Tile(64, 64, 32), "half": True}]
    table[dense.KERNELS["thin"]] = [ending | readings | {"tile": Tile(4, 4)}]
    table[dense.REDUCE] = [ending]
    for kind, kernel in flash_attention.KERNELS.items():
        table.setdefault(kernel, []).append({"kind": kind, "present": ["mask"], "half": True})
        if kind != "grad_mask":
            table[kernel].append({"kind": kind, "present": ["spans"]})
    for kind, kernel in flash_attention.TILED_KERNELS.items():
        table.setdefault(kernel, []).append({"kind": kind, "lanes": 8, "blocks": 1, "present": ["mask"], "half": True})
        table[kernel].append({"kind": kind, "lanes": 16, "blocks": 2, "present": ["spans"]})
    table[flash_attention.MERGE] = [{}]
    return [(kernel, options) for kernel, variants in table.items() for options in variants]


def test_every_other_kernel():
    variants = [*recurrent_variants(), *other_variants()]
    for kernel, options in variants:
        compose(kernel, **options)
    covered = {kernel._source for kernel in [*matmul_kernels.KERNELS.values(), *(kernel for kernel, _ in variants)]}
    entry_points = {path for path in SHADERS.rglob("*.wgsl") if "@compute" in path.read_text(encoding="utf-8")}
    covered.add(SHADERS / "runtime/elementwise.wgsl")  # tests/arrays/test_traversal.py runs its variants
    no_kernels = {"add.wgsl", "entry.wgsl", "pace.wgsl", "count_pass.wgsl"}
    assert {path.name for path in entry_points - covered} == no_kernels


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("var sum: f32;", "no initializer"),
        ("let y = tanh(1.0);", "bare tanh"),
        ("for (var j = 1u; j <= i; j++) {}", "up to and including"),
        ("var v = vec4f(); v[i] = 1.0;", "run-time index"),
        ("var m = mat4x4f(); m[0][i] += 1.0;", "run-time index"),
        ("quads[quads[0].x][i] = 1u;", "run-time index"),
        ("} alias Values = vec4f; fn g() { let zero = Values();", "through an alias"),
        ("if i < 1u { g(); return; } g(); } fn g() { workgroupBarrier();", "between barriers"),
    ],
)
def test_the_text_rules_catch_what_they_forbid(body, words):
    module = "var<storage, read_write> quads: array<vec4u>; fn f(i: u32) {{ quads[i] = vec4u(); quads[i][1] = 2u; {} }}"
    assert portability.text_faults(module.format("")) == []
    (fault,) = portability.text_faults(module.format(body))
    assert words in fault


def test_tint_catches_what_wgpu_lets_through():
    code = "@compute @workgroup_size(2) fn main(@builtin(local_invocation_index) i: u32) { if i == 0u { workgroupBarrier(); } }"
    with pytest.raises(Exception, match="uniform control flow"):
        portability.compile_with_tint(code)
