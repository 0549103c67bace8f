"""Where the window of a convolution or a pooling stands in an image, for any kind of size."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from graphfix.ext import Node


@dataclass(frozen=True)
class Window:
    """Its moves along one axis. A size is an int, a tensor or a symbol, and `maximum` fits it."""

    axis: int
    taps: int  # How many elements it reads, which are `dilation` apart.
    dilation: int
    stride: int
    border: tuple[int, int] | None  # None for "SAME", whose border depends on the size.

    @property
    def extent(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def has_border(self) -> bool:
        return self.extent > 1 if self.border is None else any(self.border)

    def span(self, size: Any) -> Any:
        """Each whole stride in it is a step. The op fails unless it is above minus one stride."""
        lost = 1 if self.border is None else self.extent - sum(self.border)
        return size + (self.stride - lost)

    def steps(self, size: Any, maximum: Callable[[Any, int], Any]) -> Any:
        span = self.span(size)
        return (span if self.border is None else maximum(span, 0)) // self.stride

    def before(self, size: Any, maximum: Callable[[Any, int], Any]) -> Any:
        """How far ahead of the image its first step starts."""
        if self.border is not None:
            return self.border[0]
        if self.stride == 1 or self.extent <= 2:
            return (self.extent - 1) // 2
        return maximum((self.steps(size, maximum) - 1) * self.stride + self.extent - size, 0) // 2


def image_axes(node: Node) -> tuple[int, int]:
    return (1, 2) if node.attr("data_format") == "NHWC" else (2, 3)


def windows_of(node: Node, kernel: Sequence[int] | None = None) -> list[Window]:
    """Along the height and the width. A convolution needs the shape of its `kernel`."""
    axes, padding = image_axes(node), node.attr("padding")
    taps = [node.attr("ksize")[axis] for axis in axes] if kernel is None else kernel[:2]
    borders = node.attr("explicit_paddings") if padding == "EXPLICIT" else [0] * 8
    return [
        Window(
            axis,
            count,
            node.attr("dilations", [1] * 4)[axis],
            node.attr("strides")[axis],
            None if padding == "SAME" else (borders[2 * axis], borders[2 * axis + 1]),
        )
        for axis, count in zip(axes, taps, strict=True)
    ]
