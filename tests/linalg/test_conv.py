"""Convolutions against their dense float64 matrices.

Compilation is the cost here. So the options and the plans, which are plain Python, meet hundreds of geometries, and
the compiled functions meet one of each kind.
"""

import functools
import itertools
import math
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax import export

from jaxbounds.linalg import conv_norm, conv_norm_upper, conv_singular_values, host_conv_norm
from jaxbounds.linalg._conv import _operator, _plan
from jaxbounds.linalg._conv._geometry import ConvGeometry
from jaxbounds.linalg._conv._methods import operator_norm, operator_norm_upper
from jaxbounds.linalg._conv._options import read_options
from jaxbounds.linalg._conv._squaring import norm_ceilings

DEFAULTS = {
    "strides": 1,
    "padding": "SAME",
    "input_dilation": 1,
    "kernel_dilation": 1,
    "feature_group_count": 1,
    "transposed": False,
    "transpose_kernel": False,
}


def gaussian(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def selections(geometry, axis):
    """Each tap's 0-1 matrix along one axis, (taps, outputs, inputs), by dilating and padding an identity matrix."""
    size, step = geometry.input_shape[axis], geometry.input_dilation[axis]
    signal = np.zeros(((size - 1) * step + 1, size))
    signal[::step] = np.eye(size)
    before, after = geometry.padding[axis]
    mode = "wrap" if geometry.circular[axis] else "reflect" if geometry.reflect else "constant"
    signal = np.pad(signal, [(max(before, 0), max(after, 0)), (0, 0)], mode)
    signal = signal[max(-before, 0) : max(0, len(signal) - max(-after, 0))]
    taps = np.arange(geometry.kernel_shape[axis]) * geometry.kernel_dilation[axis]
    return signal[taps[:, None] + np.arange(0, len(signal) - taps[-1], geometry.strides[axis])]


def assemble(kernel, patterns, groups=1):
    """Σ over taps of (the axes' patterns) ⊗ (the tap's weights), with channels last."""
    matrix = 0
    for tap in np.ndindex(kernel.shape[:-2]):
        weights = np.asarray(kernel[tap], np.float64).T
        weights = np.tile(weights, groups) * np.kron(
            np.eye(groups), np.ones((len(weights) // groups, weights.shape[1]))
        )
        matrix = matrix + functools.reduce(np.kron, [*(p[t] for p, t in zip(patterns, tap, strict=True)), weights])
    return matrix


def dense(kernel, geometry):
    return assemble(kernel, [selections(geometry, axis) for axis in range(kernel.ndim - 2)], geometry.groups)


def spectrum(matrix):
    return np.linalg.svd(matrix, compute_uv=False)


def flax_matrix(kernel, input_shape, *, transposed=False, **options):
    """The Jacobian of Flax's own layer."""
    inputs, outputs = kernel.shape[-2:][:: -1 if options.get("transpose_kernel") else 1]
    inputs *= options.get("feature_group_count", 1)
    if transposed and isinstance(options.get("strides"), int):
        options["strides"] = (options["strides"],) * len(input_shape)
    layer = (nn.ConvTranspose if transposed else nn.Conv)(outputs, kernel.shape[:-2], use_bias=False, **options)
    basis = np.eye(math.prod(input_shape) * inputs, dtype=np.float32).reshape(-1, *input_shape, inputs)
    images = jax.jit(layer.apply)({"params": {"kernel": kernel}}, basis)
    return np.asarray(images, np.float64).reshape(len(basis), -1).T


def assert_brackets(estimate, bound, truth, *, excess):
    assert truth * (1 - 1e-3) <= estimate <= truth * (1 + 1e-5)
    assert truth <= bound <= truth * (1 + excess)


def assert_on_host(kernel, geometry, truth, *, excess):
    estimate, bound = (host_conv_norm(kernel, geometry, upper=upper) for upper in (False, True))
    assert_brackets(estimate, bound, truth, excess=excess)
    assert truth <= host_conv_norm(kernel, geometry, upper=True, proved=True) <= truth * (1 + excess)
    return estimate, bound


def assert_norms(kernel, input_shape, options, truth, *, excess=1e-3):
    """Both the compiled functions and the host's bracket the truth, and they agree."""
    estimate, bound = (float(norm(kernel, input_shape, **options)) for norm in (conv_norm, conv_norm_upper))
    assert_brackets(estimate, bound, truth, excess=excess)
    on_host = assert_on_host(kernel, read_options(kernel, input_shape, **DEFAULTS | options)[1], truth, excess=excess)
    assert on_host == (pytest.approx(estimate, rel=2e-4), pytest.approx(bound, rel=2e-6))


@st.composite
def geometries(draw, rank, largest):
    kinds = st.sampled_from(["zero", "zero", "circular", "periodic"])
    reflect = draw(st.integers(0, 5)) == 0
    axes = []
    for kind in (draw(kinds) for _ in range(rank)):
        size, taps = draw(st.integers(1, largest)), draw(st.integers(1, 5))
        stride, dilation = draw(st.integers(1, 4)), draw(st.integers(1, 3))
        zeros = kind == "zero" and not reflect
        padding = tuple(draw(st.integers(-2 if zeros else 0, 7)) for _ in range(2))
        if kind == "periodic":
            size, padding = -(-size // stride) * stride, ((taps - 1) * dilation, 0)
        axes.append((size, taps, stride, padding, draw(st.integers(1, 3)) if zeros else 1, dilation, kind != "zero"))
    *fields, circular = zip(*axes, strict=True)
    geometry = ConvGeometry(*fields, 1, circular, reflect)
    assume(all(np.any(geometry.reads(axis) >= 0) for axis in range(rank)))
    return geometry


def plan_spectra(kernel, plan):
    """The singular values at each distinct frequency."""
    carried = [axis.rows[:, :, None] == np.arange(axis.shape[0]) for axis in plan]
    patterns = [axis.phases[..., None] * mask for axis, mask in zip(plan, carried, strict=True)]
    return [
        spectrum(assemble(kernel, [pattern[f] for pattern, f in zip(patterns, frequency, strict=True)]))
        for frequency in _plan.distinct_frequencies(plan)[0]
    ]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.one_of(geometries(1, 40), geometries(2, 6)), st.sampled_from(["gaussian", "ones", "alternating"]))
def test_every_plan_and_the_host_bound_the_dense_norm(geometry, weights):
    shape = (*geometry.kernel_shape, 2, 1)
    kernel = {"gaussian": gaussian(*shape), "ones": np.ones(shape), "alternating": (-1.0) ** np.indices(shape).sum(0)}
    kernel = kernel[weights]
    values = spectrum(dense(kernel, geometry))
    if values[0] > 1e-9:
        assert_on_host(np.float32(kernel), geometry, values[0], excess=1)

    choices = [_plan.bounding_choices(geometry, axis) for axis in range(len(geometry.input_shape))]
    for plan in itertools.product(*choices):
        bound = math.prod(axis.factor for axis in plan) * np.max(plan_spectra(kernel, plan))
        assert bound >= values[0] - 1e-9

    if plan := _plan.norm_plan(geometry):
        assert np.max(plan_spectra(kernel, plan)) == pytest.approx(values[0], abs=1e-9)

    plan = _plan.spectrum_plan(geometry)
    found = np.sort(np.array(plan_spectra(kernel, plan))[_plan.distinct_frequencies(plan)[1]], axis=None)[::-1]
    np.testing.assert_allclose(np.pad(found, (0, len(values) - len(found))), values, atol=1e-9)


FLAX_LAYERS = [
    ((3, 2, 2, 3), (5, 6), {"strides": (2, 3)}),
    ((4, 2, 3), (7,), {"strides": 2, "padding": "SAME_LOWER"}),
    ((3, 2, 3), (9,), {"padding": "VALID", "kernel_dilation": 2, "strides": None}),
    ((3, 2, 3), (6,), {"padding": "CAUSAL", "kernel_dilation": 2}),
    ((4, 3, 2, 3), (5, 2), {"padding": "CIRCULAR", "strides": 2, "kernel_dilation": (1, 3)}),
    ((4, 5, 2, 3), (5, 2), {"padding": "REFLECT"}),
    ((3, 3, 1, 4), (4, 4), {"padding": 2, "feature_group_count": 2}),
    ((3, 2, 2, 3), (4, 5), {"padding": [(3, -1), 1], "input_dilation": (2, 3), "strides": (3, 2)}),
    *(
        (shape, (3, 4), {"transposed": True, "transpose_kernel": flip, "padding": padding, **options})
        for padding in ("SAME", "VALID", "CIRCULAR", [(0, 2), (3, 1)])
        for shape, flip, options in [
            ((4, 2, 2, 3), False, {"strides": (2, 3)}),
            ((3, 3, 2, 3), True, {"strides": (2, 1), "kernel_dilation": (1, 2)}),
        ]
    ),
]


@pytest.mark.parametrize(("shape", "input_shape", "options"), FLAX_LAYERS, ids=str)
def test_options_mean_what_they_do_in_flax(shape, input_shape, options):
    kernel, geometry = read_options(gaussian(*shape), input_shape, **DEFAULTS | options)
    expected = spectrum(flax_matrix(gaussian(*shape), input_shape, **options))
    np.testing.assert_allclose(spectrum(dense(np.asarray(kernel), geometry)), expected, atol=1e-5)


@pytest.mark.never_low
@pytest.mark.parametrize(
    ("shape", "input_shape", "options", "excess"),
    [
        ((3, 2, 2, 2, 4), (3, 4, 3), {"strides": (1, 2, 1), "feature_group_count": 2}, 1e-3),
        ((3, 3, 2, 40), (3, 3), {"strides": 2, "transposed": True}, 1e-3),
        ((4, 1, 3), (120,), {"strides": 3, "padding": "REFLECT"}, 1e-3),
        ((3, 3, 3, 8), (12, 14), {"padding": "CIRCULAR", "strides": (2, 1), "feature_group_count": 2}, 1e-3),
        ((3, 3, 1, 4), (16, 16), {"padding": "CIRCULAR", "feature_group_count": 4}, 1e-3),
        ((1, 1, 5, 7), (9, 9), {"strides": 2}, 1e-3),
    ],
    ids=["3-D groups", "transposed", "reflected", "circular groups", "circular depthwise", "1x1"],
)
def test_norms_bracket_the_flax_layer(shape, input_shape, options, excess):
    kernel = gaussian(*shape)
    matrix = flax_matrix(kernel, input_shape, **options)
    truth = np.linalg.eigvalsh(matrix.T @ matrix)[-1] ** 0.5
    assert_norms(kernel, input_shape, options, truth, excess=excess)


@pytest.mark.never_low
def test_an_axis_of_each_kind():
    geometry = ConvGeometry((7, 5), (3, 4), (2, 1), ((2, 0), (-1, 3)), (1, 2), (1, 1), 2, (True, False))
    kernel, x = gaussian(3, 4, 2, 6), gaussian(1, 7, 5, 4)
    matrix = dense(kernel, geometry)
    y = jax.jit(geometry.apply)(kernel, x)
    assert y.shape == (1, *geometry.output_shape, 6)
    np.testing.assert_allclose(y.ravel(), matrix @ x.ravel(), atol=1e-5)
    norms = operator_norm(kernel, geometry), operator_norm_upper(kernel, geometry)
    assert_brackets(*norms, spectrum(matrix)[0], excess=1e-3)
    assert_on_host(kernel, geometry, spectrum(matrix)[0], excess=1e-3)

    # What an accelerator runs in place of the CPU's patches.
    matvec = jax.jit(_operator._by_convolution(kernel, geometry))
    np.testing.assert_allclose(matvec(x.ravel()), matrix.T @ matrix @ x.ravel(), atol=1e-4)


ONES = np.ones((3, 3, 1, 1), np.float32)
EDGES = np.outer([1, 0, -1], [1, 0, -1]).reshape(3, 3, 1, 1).astype(np.float32)


@pytest.mark.never_low
@pytest.mark.parametrize(
    ("kernel", "size", "options", "truth"),
    [
        (ONES, 8, {}, 8.290859),
        (ONES, 8, {"padding": "CIRCULAR"}, 9),
        (EDGES, 8, {}, 3.532088),
        (ONES, 9, {"padding": "VALID", "strides": 2}, 4.618033),
        (ONES, 8, {"padding": "CIRCULAR", "strides": 2}, 5),
        (ONES, 7, {"padding": "CIRCULAR", "strides": 2}, 5.618033),
    ],
)
def test_known_norms(kernel, size, options, truth):
    assert_norms(kernel, (size, size), options, truth)


@pytest.mark.never_low
def test_a_long_axis_is_sampled_and_shortened():
    # The second difference on n points has norm 2 + 2·cos(π / (n + 1)), at a frequency that no sample meets.
    kernel = np.kron(np.array([1, -2, 1], np.float32)[:, None, None], np.eye(8, dtype=np.float32))
    assert_norms(kernel, 100_000, {}, 2 + 2 * math.cos(math.pi / 100_001), excess=1e-2)


@pytest.mark.never_low
def test_the_largest_frequency_is_found_among_near_ties():
    kernel = 0.02 * gaussian(3, 3, 24, 24)
    kernel[1, 1] += np.eye(24)
    truth = spectrum(np.fft.fft2(kernel.astype(np.float64), (24, 24), (0, 1))).max()
    assert_norms(kernel, (24, 24), {"padding": "CIRCULAR"}, truth)


@pytest.mark.parametrize("strides", [1, 2])
@pytest.mark.parametrize(
    ("shape", "input_shape", "groups"),
    [
        ((3, 3, 1, 16), (9, 8), 1),
        ((3, 3, 16, 1), (9, 8), 1),
        ((3, 3, 12, 12), (6, 5), 1),
        ((3, 2, 3, 4, 8), (4, 3, 4), 2),
        ((3, 3, 1, 6), (7, 7), 6),
        ((2, 2, 3, 8), (6, 6), 2),
    ],
    ids=str,
)
def test_the_host_gathers_any_axes_and_compiles_nothing(shape, input_shape, groups, strides, no_compilation):
    kernel = gaussian(*shape)
    geometry = read_options(kernel, input_shape, **DEFAULTS | {"strides": strides, "feature_group_count": groups})[1]
    truth = spectrum(dense(kernel, geometry))[0]
    with no_compilation():
        assert_on_host(kernel, geometry, truth, excess=0.05)


def test_the_host_on_a_large_image_with_two_peaks():
    # The flat channel is higher on this image, and the peaked one on an endless image.
    kernel = np.zeros((3, 3, 2, 2), np.float32)
    kernel[..., 0, 0], kernel[1, 1, 1, 1] = 1, 8.9985
    geometry = read_options(kernel, (100, 100), **DEFAULTS)[1]
    assert (1 + 2 * math.cos(math.pi / 101)) ** 2 < 8.9985
    assert_on_host(kernel, geometry, kernel[1, 1, 1, 1].item(), excess=0.02)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("padding", ["SAME", "CIRCULAR"])
@pytest.mark.parametrize(("dtype", "scale"), [(np.float32, 1e30), (np.float32, 1e-30), (np.float64, 1e200)])
def test_the_host_with_extreme_kernels(padding, dtype, scale):
    kernel = gaussian(3, 3, 4, 6).astype(dtype) * dtype(scale)
    kernel[..., :3] = 0
    geometry = read_options(gaussian(3, 3, 4, 6), (8, 8), **DEFAULTS | {"padding": padding, "feature_group_count": 2})[
        1
    ]
    assert_on_host(kernel, geometry, spectrum(dense(kernel, geometry))[0], excess=0.05)
    for value, expected in [(0, 0), (np.nan, np.nan), (np.inf, np.nan)]:
        norms = [host_conv_norm(np.full_like(kernel, value), geometry, upper=upper) for upper in (False, True)]
        np.testing.assert_array_equal(norms, expected)


@pytest.mark.parametrize(
    ("norm", "padding"), [(conv_norm, "SAME"), (conv_norm, "CIRCULAR"), (conv_norm_upper, "CIRCULAR")]
)
def test_values_and_gradients_of_a_batch_with_extreme_members(norm, padding):
    kernel = gaussian(3, 2, 3)
    geometry = read_options(kernel, 9, **DEFAULTS | {"padding": padding})[1]
    left, values, right = np.linalg.svd(dense(kernel, geometry))
    slope = np.einsum("tpq,po,qi->tio", selections(geometry, 0), left[:, 0].reshape(9, 3), right[0].reshape(9, 2))
    scales = np.array([1, 1e20, 1e-20, 0, np.nan, np.inf], np.float32)

    with jax.numpy_dtype_promotion("strict"):
        function = jax.jit(jax.vmap(jax.value_and_grad(lambda kernel: norm(kernel, 9, padding=padding))))
        norms, gradients = function(scales[:, None, None, None] * kernel)

    np.testing.assert_allclose(norms, [*(scales[:4] * values[0]), np.nan, np.nan], rtol=1e-3)
    np.testing.assert_allclose(gradients[:4], [slope, slope, slope, 0 * slope], atol=5e-3)
    assert np.isnan(gradients[4:]).all()


@pytest.mark.never_low
@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(0, 2**16), st.sampled_from([0, 1e-4, 0.1, 30]), st.sampled_from([0, 0.9, 0.9999, 1.1]))
def test_squaring_bounds_every_block_and_the_largest_tightly(seed, decay, known):
    rng = np.random.default_rng(seed)
    left, _, right = np.linalg.svd(rng.standard_normal((4, 12, 20, 2)) @ [1, 1j], full_matrices=False)
    blocks = (left * np.exp(-decay * np.arange(12)) @ right) * np.array([0.999, 1, 0, 1e-3])[:, None, None]
    parts = np.stack([blocks.real, blocks.imag], axis=1).astype(np.float32)
    truth = spectrum(np.einsum("bzrc,z->brc", parts, np.array([1, 1j])))[:, 0]
    for function in (jax.jit(norm_ceilings), np.errstate(divide="ignore")(norm_ceilings)):
        ceilings = np.asarray(function(parts, np.float32(known)))
        assert np.all(ceilings >= truth)
        assert ceilings.max() <= max(1, known) * 1.001


def test_half_precision_kernels_with_batch_axes():
    kernels = (
        jnp.array([[100, 0], [jnp.nan, 6e4]], jnp.float16).reshape(2, 2, 1, 1, 1, 1)
        * ONES.astype(jnp.float16)[None, None]
    )
    norms = conv_norm(kernels, (8, 8), padding="CIRCULAR")
    assert norms.dtype == jnp.float32
    np.testing.assert_allclose(norms, [[900, 0], [np.nan, 5.4e5]], rtol=1e-5)


def upper_on_host(kernels, size, **options):
    geometry = read_options(kernels, size, **DEFAULTS | options)[1]
    return np.vectorize(lambda one: host_conv_norm(one, geometry, upper=True), signature="(t,i,o)->()")(kernels)


@pytest.mark.never_low
@pytest.mark.parametrize("upper", [conv_norm_upper, upper_on_host])
def test_bounds_survive_idle_taps_cancellation_and_subnormal_weights(upper):
    # On one pixel, zero padding leaves only the middle tap.
    kernels = np.array([[1e30, 1e-10, 1e30], [np.nan, 1, 0], [0, 1e-42, 0]], np.float32).reshape(3, 3, 1, 1)
    idle, bad, subnormal = np.asarray(upper(kernels, 1))
    assert kernels[0, 1].item() <= idle <= 1.001e-10
    assert np.isnan(bad)
    assert subnormal >= kernels[2, 1].item()
    # Circular padding adds them all, which float32 rounds to 0.
    assert upper(np.array([1, 1e-9, -1], np.float32).reshape(3, 1, 1), 1, padding="CIRCULAR") >= 1e-9
    assert upper(np.ones((1, 1, 1)), 1, padding=1, strides=2) == 0


@pytest.mark.parametrize(
    ("shape", "input_shape", "options"),
    [
        ((3, 2, 2, 6), (6, 7), {"strides": 2, "feature_group_count": 2}),
        ((2, 3, 2), (3,), {"strides": 3, "transposed": True, "kernel_dilation": 3}),
    ],
)
def test_circular_spectrum(shape, input_shape, options):
    kernel = gaussian(*shape)
    expected = spectrum(flax_matrix(kernel, input_shape, padding="CIRCULAR", **options))
    good, bad = conv_singular_values(np.stack([kernel, np.nan * kernel]), input_shape, **options)
    np.testing.assert_allclose(good, expected, atol=1e-5)
    assert np.isnan(bad).all()


@pytest.mark.parametrize("padding", ["SAME", "CIRCULAR"])
def test_programs_suit_a_tpu(padding):
    def norms(kernel):
        return conv_norm(kernel, (32, 32), padding=padding) + conv_norm_upper(kernel, (32, 32), padding=padding)

    kernel = jax.ShapeDtypeStruct((3, 3, 16, 16), jnp.float32)
    program = export.export(jax.jit(jax.value_and_grad(norms)), platforms=["tpu"])(kernel).mlir_module()
    products = [line for line in program.splitlines() if re.search(r"stablehlo\.(dot_general|convolution)", line)]
    assert products
    assert all("HIGHEST" in line for line in products)
    assert not re.search(r"f64|custom_call @(Eigh|Qr)", program)


@pytest.mark.parametrize(
    ("kernel", "input_shape", "options", "message"),
    [
        (ONES, (8, 8, 1), {}, "spatial axes alone"),
        (ONES, (8, 0), {}, "at least 1"),
        (ONES, (8.0, 8), {}, "integers"),
        (ONES, (2, 2), {"padding": "VALID"}, "no output"),
        (ONES, (8, 8), {"strides": 0}, "positive"),
        (ONES, (8, 8), {"strides": (1, 1, 1)}, "2 of them"),
        (ONES, (8, 8), {"padding": "FULL"}, "must be one of"),
        (ONES, (8, 8), {"padding": [(1, 1)]}, "each of 2 axes"),
        (ONES, (8, 8), {"padding": "CAUSAL"}, "one spatial axis"),
        (ONES, (8, 8), {"padding": "REFLECT", "transposed": True}, "must be one of"),
        (ONES, (8, 8), {"input_dilation": 2}, "explicit"),
        (ONES, (8, 8), {"transpose_kernel": True}, "transposed=True"),
        (ONES, (8, 8), {"transposed": True, "feature_group_count": 2}, "neither"),
        (ONES, (8, 8), {"feature_group_count": 2}, "multiple of feature_group_count"),
        (1j * ONES, (8, 8), {}, "real kernel"),
    ],
)
def test_wrong_arguments_are_explained(kernel, input_shape, options, message):
    for norm in (conv_norm, conv_norm_upper):
        with pytest.raises(ValueError, match=message):
            norm(kernel, input_shape, **options)


def test_a_spectrum_that_needs_a_huge_matrix_is_refused():
    with pytest.raises(ValueError, match="strides divide"):
        conv_singular_values(np.ones((3, 3, 64, 64), np.float32), (55, 55), strides=2)
