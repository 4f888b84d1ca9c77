"""Line charts as inline SVG. Tick labels are true values, with no offset or common factor."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from math import ceil, floor, log10
from statistics import fmean
from typing import Literal, NamedTuple

from markupsafe import Markup

from preferent.common.arithmetic import ceil_div
from preferent.rendering.elements import build_element

type Point = tuple[float, float]

COLOR_COUNT = 8  # The classes color-N in report.css.
_WIDTH, _HEIGHT = 330, 190
_TOP_MARGIN, _RIGHT_MARGIN, _BOTTOM_MARGIN = 8, 20, 36
_CHARACTER_WIDTH = 7.2
_MAX_TICK_INTERVALS = 5
_MAX_LINE_POINTS, _MAX_MARKED_POINTS = 100, 30
_MIN_RELATIVE_RANGE = 1e-9


@dataclass(frozen=True)
class Curve:
    """`intervals` is empty, or has the bounds of each point. `color_index` is None for a reference line."""

    label: str
    color_index: int | None
    points: Sequence[Point]
    style: Literal["solid", "dashed", "markers"] = "solid"
    intervals: Sequence[Point] = ()

    @property
    def class_name(self) -> str:
        color = "reference" if self.color_index is None else f"color-{self.color_index % COLOR_COUNT}"
        return f"{color} {self.style}"


class Axis(NamedTuple):
    """Maps the range of `ticks` to the coordinates from `start` to `end`."""

    ticks: list[float]
    start: float
    end: float

    def scale(self, value: float) -> float:
        fraction = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + fraction * (self.end - self.start), 1)


def render_chart(title: str, x_label: str, curves: Sequence[Curve]) -> Markup:
    """Return a figure with a caption and a legend. Each curve needs a point."""
    x_values = [x for curve in curves for x, _ in curve.points]
    y_values = [y for curve in curves for _, y in curve.points]
    y_values += [bound for curve in curves for interval in curve.intervals for bound in interval]
    x_ticks = compute_ticks(min(x_values), max(x_values), is_integer=x_label in ("step", "round"))
    y_ticks = compute_ticks(min(y_values), max(y_values))
    y_labels = format_ticks(y_ticks)
    x_axis = Axis(x_ticks, round(_CHARACTER_WIDTH * max(map(len, y_labels))) + 8, _WIDTH - _RIGHT_MARGIN)
    y_axis = Axis(y_ticks, _HEIGHT - _BOTTOM_MARGIN, _TOP_MARGIN)

    elements = []
    for tick, label in zip(y_ticks, y_labels, strict=True):
        y = y_axis.scale(tick)
        elements.append(build_element("path", class_="grid", d=f"M{x_axis.start} {y}H{x_axis.end}"))
        elements.append(_render_label(label, x_axis.start - 6, y + 4, "y-tick"))
    x_labels = format_ticks(x_ticks, abbreviates=True)
    label_width = _CHARACTER_WIDTH * (max(map(len, x_labels)) + 1)
    stride = ceil(label_width / (x_axis.scale(x_ticks[1]) - x_axis.start))
    for tick, label in list(zip(x_ticks, x_labels, strict=True))[::stride]:
        elements.append(_render_label(label, x_axis.scale(tick), y_axis.start + 16, "x-tick"))
    elements.append(_render_label(x_label, (x_axis.start + x_axis.end) / 2, _HEIGHT - 4, "x-label"))
    elements += [_render_curve(curve, x_axis, y_axis) for curve in curves]

    svg = build_element("svg", *elements, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title)
    entries = [build_element("li", curve.label, class_=curve.class_name) for curve in curves]
    legend = build_element("ul", *entries, class_="legend")
    return build_element("figure", build_element("figcaption", title), svg, legend)


def compute_ticks(minimum: float, maximum: float, is_integer: bool = False) -> list[float]:
    """Return evenly spaced round numbers that enclose the range."""
    magnitude = max(abs(minimum), abs(maximum))
    if maximum - minimum <= _MIN_RELATIVE_RANGE * magnitude:
        padding = 1 if is_integer or not magnitude else magnitude / 10
        minimum, maximum = minimum - padding if minimum else 0, maximum + padding
    min_interval = max((maximum - minimum) / _MAX_TICK_INTERVALS, is_integer)
    power = 10.0 ** floor(log10(min_interval))
    interval = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= min_interval)
    first_index, last_index = floor(round(minimum / interval, 6)), ceil(round(maximum / interval, 6))
    return [index * interval for index in range(first_index, last_index + 1)]


def format_ticks(ticks: Sequence[float], abbreviates: bool = False) -> list[str]:
    """With `abbreviates`, 20000 is "20k"."""
    exponent = floor(round(log10(ticks[1] - ticks[0]), 3))
    magnitude = floor(log10(max(abs(ticks[0]), abs(ticks[-1]))))
    if not -4 <= magnitude < 9:
        return [f"{tick:.{max(magnitude - exponent, 0)}e}" if tick else "0" for tick in ticks]
    if abbreviates and exponent >= 3:
        divisor, suffix = (1e6, "M") if magnitude >= 6 else (1e3, "k")
        return [f"{tick / divisor:g}{suffix}" if tick else "0" for tick in ticks]
    return [f"{tick:z,.{max(-exponent, 0)}f}" for tick in ticks]


def _render_label(text: str, x: float, y: float, class_name: str) -> Markup:
    return build_element("text", text, x=f"{x:g}", y=f"{y:g}", class_=class_name)


def _render_curve(curve: Curve, x_axis: Axis, y_axis: Axis) -> Markup:
    """A long curve becomes the means of consecutive points, in a band from their minimum to their maximum."""

    def format_points(points: Sequence[Point]) -> str:
        return " ".join(f"{x_axis.scale(x):g},{y_axis.scale(y):g}" for x, y in points)

    elements, points = [], curve.points
    if len(points) > _MAX_LINE_POINTS:
        batches = batched(points, ceil_div(len(points), _MAX_LINE_POINTS), strict=False)
        bins = [(fmean(x for x, _ in batch), [y for _, y in batch]) for batch in batches]
        outline = [(x, max(values)) for x, values in bins] + [
            (x, min(values)) for x, values in reversed(bins)
        ]
        elements.append(build_element("polygon", points=format_points(outline)))
        points = [(x, fmean(values)) for x, values in bins]
    if curve.style != "markers":
        elements.append(build_element("polyline", points=format_points(points)))
    for (x, _), (low, high) in zip(points, curve.intervals, strict=False):
        elements.append(
            build_element("polyline", points=format_points([(x, low), (x, high)]), class_="interval")
        )
    if curve.style == "markers" or (len(points) <= _MAX_MARKED_POINTS and curve.color_index is not None):
        for x, y in points:
            tooltip = build_element("title", f"{x:.6g}: {y:.6g}")
            center = {"cx": f"{x_axis.scale(x):g}", "cy": f"{y_axis.scale(y):g}"}
            elements.append(
                build_element("circle", tooltip, r="4" if curve.style == "markers" else "2.3", **center)
            )
    return build_element("g", *elements, class_=curve.class_name)
