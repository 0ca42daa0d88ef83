"""Chooses, from shapes alone, a family of small matrices whose largest norm bounds a convolution's.

Each spatial axis is either kept whole inside the matrices, or put on a circle, where the Fourier transform splits it
into one matrix a frequency. All of this runs in NumPy.

The four ways to treat an axis, why each gives a bound, and by how much it can raise the result:

- Kept whole inside the matrices. It is the operator itself. Excess: none.
- A circular axis, on its own circle. The Fourier transform is unitary. If the stride does not divide the size, the
  outputs are among those at their greatest common divisor; taking each at most m times costs √m. Excess: none if the
  stride divides the size.
- On an enclosing circle. On a circle long enough that nothing wraps round onto data, the operator is a submatrix. That
  stays true when what wraps round changes sign, which moves the frequencies by half a step, off the peak that most
  kernels have at 0. Wrapped or mirrored padding counts as further input; copying a value m times costs √m. Excess:
  falls as (kernel / input)² with zero padding.
- On N sampled frequencies. A polynomial of degree d on the unit circle is at most its maximum over N equally spaced
  points, divided by cos(πd/2N). Apply this to uᴴ·A(ω)·v. Excess: at most that factor: 0.5% for 3 taps and N = 32.

A tighter way is taken if it gains 1% for about 5 GFLOP of further work.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from jaxbounds.linalg._conv._geometry import ConvGeometry

# The exchange rate between time and tightness: 1% is worth 5 GFLOP.
_FLOPS_PER_LOG_SLACK = 5e11
# In a train step it is worth 0.2.
_FLOPS_PER_LOG_SLACK_IF_QUICK = 2e10
_FLOPS_TO_VISIT_A_BLOCK = 2e5
_MOST_ENTRIES_IN_A_BLOCK = 2**24
_SAMPLES_PER_DEGREE = (8, 12, 16, 24, 32, 64, 256)


@dataclasses.dataclass(frozen=True)
class AxisPlan:
    """One axis's part in the blocks.

    At frequency `f`, tap `t` carries row `rows[t, c]` into column `c` times `exp(2πi·f·shifts[t, c] / period)`.

    Attributes:
        rows: (taps, columns); -1 where the tap carries nothing.
        shifts: (taps, columns).
        period: The number of frequencies.
        half_step: Whether they are 1/2, 3/2, ... instead of 0, 1, ...
        factor: The blocks' largest norm is multiplied by this.
        slack: A guess at the log of bound over truth, which only steers the choice. Zero if the plan is exact.
    """

    rows: np.ndarray
    shifts: np.ndarray
    period: int = 1
    half_step: bool = False
    factor: float = 1.0
    slack: float = 0.0

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and of columns."""
        return max(1, int(self.rows.max()) + 1), self.rows.shape[1]

    @property
    def is_real(self) -> bool:
        """Whether every phase is real."""
        return self.period == 1 or (self.period == 2 and not self.half_step)

    @property
    def tap_gain(self) -> float:
        """The largest norm of one tap's pattern: the root of the most columns that it carries one row into."""
        return math.sqrt(max(np.bincount(rows[rows >= 0], minlength=1).max() for rows in self.rows))

    @functools.cached_property
    def phases(self) -> np.ndarray:
        """(period, taps, columns), in float64."""
        half_steps = 2 * np.arange(self.period) + self.half_step
        phases = np.exp(1j * np.pi * (half_steps[:, None, None] * self.shifts % (2 * self.period)) / self.period)
        return phases.real if self.is_real else phases


@functools.lru_cache(maxsize=256)
def bounding_plan(geometry: ConvGeometry, channels: tuple[int, ...], quick: bool = False) -> tuple[AxisPlan, ...]:
    """The best trade of time for tightness, for a kernel whose last two axes are `channels`."""
    rate = _FLOPS_PER_LOG_SLACK_IF_QUICK if quick else _FLOPS_PER_LOG_SLACK

    def price(plan: Sequence[AxisPlan]) -> tuple[bool, float]:
        rows, columns = (math.prod(axis.shape[side] for axis in plan) for side in (0, 1))
        taps = math.prod(geometry.kernel_shape)
        width = 1 if all(axis.is_real for axis in plan) else 2
        short, long = sorted((width * rows * channels[0], width * columns * channels[1] // geometry.groups))
        entries = max(short * long, taps * rows * columns)
        flops: float = 2 * short * short * long + 2 * taps * short * long + 200 * entries
        flops += _FLOPS_TO_VISIT_A_BLOCK * (short > width)
        count = math.ceil(geometry.groups * math.prod(axis.period for axis in plan) / width)
        slack = sum(axis.slack for axis in plan)
        return entries > _MOST_ENTRIES_IN_A_BLOCK, slack + count * flops / rate

    choices = [list(bounding_choices(geometry, axis)) for axis in range(len(geometry.input_shape))]
    return min(itertools.product(*choices), key=price)


@functools.lru_cache(maxsize=256)
def norm_plan(geometry: ConvGeometry) -> tuple[AxisPlan, ...] | None:
    """Small blocks whose largest norm is exactly the convolution's, if every axis splits into such."""
    plan = []
    for axis in range(len(geometry.input_shape)):
        reads = geometry.reads(axis)
        if is_periodic(geometry, axis):
            plan.append(_without_repeats(_own_circle(geometry, axis)))
        elif np.bincount(reads[reads >= 0]).max() == 1 and np.all(reads >= 0, axis=0).any():
            # The windows are disjoint, so a full one has the largest norm.
            taps = np.arange(len(reads))[:, None]
            plan.append(AxisPlan(taps, np.zeros_like(taps)))
        else:
            return None
    return tuple(plan)


def spectrum_plan(geometry: ConvGeometry) -> tuple[AxisPlan, ...]:
    """Blocks whose singular values together are exactly the convolution's."""
    return tuple(
        _own_circle(geometry, axis) if is_periodic(geometry, axis) else _whole(geometry, axis)
        for axis in range(len(geometry.input_shape))
    )


def is_periodic(geometry: ConvGeometry, axis: int) -> bool:
    """Whether the outputs go evenly and exactly once round a circular axis."""
    return (
        geometry.circular[axis] and geometry.output_shape[axis] * geometry.strides[axis] == geometry.input_shape[axis]
    )


def distinct_frequencies(plan: Sequence[AxisPlan]) -> tuple[np.ndarray, np.ndarray]:
    """One of each pair of opposite frequencies, (count, axes), and which of them stands for each frequency.

    A real kernel's blocks at opposite frequencies are conjugates, with the same singular values.
    """
    periods = [axis.period for axis in plan]
    grid = np.indices(periods).reshape(len(plan), -1)
    opposite = [(-indices - axis.half_step) % axis.period for indices, axis in zip(grid, plan, strict=True)]
    first = np.minimum(np.arange(grid.shape[1]), np.ravel_multi_index(opposite, periods))
    kept, stand_in = np.unique(first, return_inverse=True)
    return grid.T[kept], stand_in


def bounding_choices(geometry: ConvGeometry, axis: int) -> Iterator[AxisPlan]:
    """Every way of treating one axis that gives a bound."""
    yield _whole(geometry, axis)
    circles = [_enclosing_circle(geometry, axis)]
    if geometry.circular[axis]:
        circles.append(_without_repeats(_own_circle(geometry, axis)))
    for circle in circles:
        yield circle
        degree = int(circle.shifts.max())
        for period in (degree * samples for samples in _SAMPLES_PER_DEGREE):
            if 0 < period < circle.period:
                # Between samples, a trigonometric polynomial rises above their maximum by this factor at most.
                rise = 1 / math.cos(math.pi * degree / (2 * period))
                factor, slack = circle.factor * rise, circle.slack + math.log(rise)
                yield AxisPlan(circle.rows, circle.shifts, period, half_step=True, factor=factor, slack=slack)


def _whole(geometry: ConvGeometry, axis: int) -> AxisPlan:
    reads = geometry.reads(axis)
    return AxisPlan(reads, np.zeros_like(reads))


def _own_circle(geometry: ConvGeometry, axis: int) -> AxisPlan:
    """A circular axis, at the largest stride that divides both its size and the real stride."""
    size, outputs = geometry.input_shape[axis], geometry.output_shape[axis]
    stride = math.gcd(size, geometry.strides[axis])
    period = size // stride
    offsets = np.arange(geometry.kernel_shape[axis])[:, None] * geometry.kernel_dilation[axis]
    shifts, rows = np.divmod(offsets, stride)
    # The real outputs are among the circle's, each taken at most `laps` times.
    laps = math.ceil(outputs / period)
    return AxisPlan(rows, shifts, period, factor=math.sqrt(laps), slack=math.log(laps * period / outputs) / 2)


def _enclosing_circle(geometry: ConvGeometry, axis: int) -> AxisPlan:
    """A circle long enough for the axis to be a submatrix of it: nothing that wraps round meets real data."""
    reads = geometry.reads(axis)
    taps, outputs = np.nonzero(reads >= 0)
    inputs = geometry.positions(axis)[taps, outputs] // geometry.input_dilation[axis]
    # Wrapped or mirrored padding counts as more input. Copying a value m times stretches by at most √m.
    _, distinct = np.unique(inputs, return_index=True)
    copies = int(np.bincount(reads[taps, outputs][distinct]).max())

    # The pattern repeats after this many inputs and outputs, which become a block's rows and columns.
    common = math.gcd(geometry.strides[axis], geometry.input_dilation[axis])
    input_cells, row = np.divmod(inputs - inputs.min(), geometry.strides[axis] // common)
    output_cells, column = np.divmod(outputs - outputs.min(), geometry.input_dilation[axis] // common)
    shift = input_cells - output_cells
    last_input, last_output = input_cells.max(), output_cells.max()
    period = 1 + int(max(last_input, last_output, last_output + shift.max(), last_input - shift.min()))

    row, column = (np.unique(index, return_inverse=True)[1] for index in (row, column))
    rows = np.full((reads.shape[0], column.max() + 1), -1)
    shifts = np.zeros_like(rows)
    rows[taps, column], shifts[taps, column] = row, shift
    # Half steps avoid frequency 0, where most kernels peak and which a finite input cannot quite reach.
    circle = _without_repeats(AxisPlan(rows, shifts, period, half_step=True))
    edge_effect = min(0.5, (math.pi * circle.shifts.max() / (2 * circle.period)) ** 2 / 2)
    return dataclasses.replace(circle, factor=math.sqrt(copies), slack=edge_effect + math.log(copies) / 2)


def _without_repeats(circle: AxisPlan) -> AxisPlan:
    """The same largest norm, from the fewest frequencies and the smallest shifts."""
    live = circle.rows >= 0
    shifts = circle.shifts.copy()
    # A shift common to a row or to a column is a unitary factor.
    for labels in (circle.rows, np.broadcast_to(np.arange(live.shape[1]), live.shape)):
        for label in np.unique(labels[live]):
            members = live & (labels == label)
            shifts[members] -= shifts[members].min()
    step = int(np.gcd.reduce(shifts, axis=None))
    if step == 0:
        return dataclasses.replace(circle, shifts=shifts, period=1, half_step=False)
    # An enclosing circle may be lengthened to a multiple of the step; an axis's own circle may not.
    period = math.ceil(circle.period / step) if circle.half_step else circle.period // math.gcd(circle.period, step)
    return dataclasses.replace(circle, shifts=shifts // step, period=period)
