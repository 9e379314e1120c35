"""Sparse matrices whose products stay unevaluated once they would fill in.

An unevaluated matrix is only ever applied to dense blocks, so its cost follows the number of
edges in its factors, however noisy the graph is.
"""

import warnings
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from vireid._utils.memory import block_size, column_spans
from vireid._utils.precision import full_float32

# One term of a sparse product, which must be sorted, costs about this many dense multiply-adds.
SPARSE_TERM_COST = 300


def pattern(pairs: "Sparse") -> Tensor:
    """``pairs`` as :func:`pair_dots` takes them. Each row's columns must rise."""
    parts = pairs.offsets, pairs.columns, pairs.values, pairs.shape
    with warnings.catch_warnings(action="ignore"):  # torch calls this layout a beta.
        return torch.sparse_csr_tensor(*parts, check_invariants=False)


def pair_dots(pairs: Tensor, rows: Tensor) -> Tensor:
    """Each pair's value plus ``rows[i] @ rows[j]``, without copying any row."""
    with full_float32():
        return torch.sparse.sampled_addmm(pairs, rows, rows.T).values()


class Matrix:
    """The sum or the product of two graphs, left unevaluated."""

    def __init__(self, left: "Matrix", right: "Matrix", is_sum: bool = False) -> None:
        self.left, self.right, self.is_sum = left, right, is_sum
        self.shape: tuple[int, int] = left.shape[0], right.shape[1]
        self.device: torch.device = left.device

    def __matmul__(self, other: "Matrix") -> "Matrix":
        return Matrix(self, other)

    def __add__(self, other: "Matrix") -> "Matrix":
        return Matrix(self, other, is_sum=True)

    def __getitem__(self, rows: slice) -> "Matrix":
        return Matrix(self.left[rows], self.right[rows] if self.is_sum else self.right, self.is_sum)

    @cached_property
    def T(self) -> "Matrix":
        return Matrix(self.right.T, self.left.T, self.is_sum)

    def scaled(self, factors: Tensor) -> Any:
        """Each row times its factor."""
        right = self.right.scaled(factors) if self.is_sum else self.right
        return Matrix(self.left.scaled(factors), right, self.is_sum)

    def apply(self, dense: Tensor) -> Tensor:
        """The product with a dense matrix."""
        right = self.right.apply(dense)
        return right.add_(self.left.apply(dense)) if self.is_sum else self.left.apply(right)

    def dense_columns(self, span: slice) -> Tensor:
        """Some columns, as a new dense matrix."""
        right = self.right.dense_columns(span)
        return right.add_(self.left.dense_columns(span)) if self.is_sum else self.left.apply(right)

    def squared_lengths(self) -> Tensor:
        height, width = self.shape
        if 8 * height < width and height * width <= block_size(self.device):
            # A few long rows take fewer passes over the edges as columns.
            return self.T.dense_columns(slice(0, height)).square_().sum(dim=0)
        total = torch.zeros(self.shape[0], dtype=torch.float32, device=self.device)
        for span in column_spans(*self.shape, self.device):
            total += torch.linalg.vector_norm(self.dense_columns(span), dim=1).square_()
        return total

    def with_unit_lengths(self) -> Self:
        return self.scaled(self.squared_lengths().clamp_min(1e-24).rsqrt())

    def with_unit_sums(self) -> Self:
        ones = torch.ones(self.shape[1], 1, dtype=torch.float32, device=self.device)
        return self.scaled(1 / self.apply(ones)[:, 0].clamp_min(1e-24))


class Sparse(Matrix):
    """Compressed rows: row i owns ``columns`` and ``values`` from ``offsets[i]`` on."""

    def __init__(self, offsets: Tensor, columns: Tensor, values: Tensor, width: int) -> None:
        self.offsets, self.columns, self.values, self.width = offsets, columns, values, width
        self.shape, self.device = (len(offsets) - 1, width), values.device

    @staticmethod
    def from_lists(indices: Tensor, width: int, values: Tensor | None = None) -> "Sparse":
        """One row per list of distinct columns, holding ``values`` or ones."""
        if values is None:
            values = torch.ones_like(indices, dtype=torch.float32)
        offsets = torch.arange(len(indices) + 1, device=indices.device) * indices.shape[1]
        return Sparse(offsets, indices.flatten(), values.flatten(), width)

    @staticmethod
    def from_entries(
        rows: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, int]
    ) -> "Sparse":
        """Entries in any order; repeated ones add up."""
        height, width = shape
        kind = torch.int32 if height * width < 2**31 else torch.int64  # Short keys sort faster.
        keys, places = (rows * width + columns).to(kind).unique(return_inverse=True)
        keys = keys.long()
        sums = values.new_zeros(len(keys)).index_add_(0, places, values)
        offsets = torch.searchsorted(keys, torch.arange(height + 1, device=keys.device) * width)
        return Sparse(offsets, keys % width, sums, width)

    @staticmethod
    def stack(parts: list["Sparse"]) -> "Sparse":
        counts = [parts[0].offsets[:1], *(part.offsets.diff() for part in parts)]
        columns = torch.cat([part.columns for part in parts])
        values = torch.cat([part.values for part in parts])
        return Sparse(torch.cat(counts).cumsum(0), columns, values, parts[0].width)

    @property
    def rows(self) -> Tensor:
        """The row of each entry."""
        return torch.repeat_interleave(self.offsets.diff(), output_size=len(self.columns))

    @cached_property
    def T(self) -> "Sparse":
        columns, order = self.columns.int().sort(stable=True)
        starts = torch.arange(self.width + 1, device=self.device)
        offsets = torch.searchsorted(columns.long(), starts)
        return Sparse(offsets, self.rows[order], self.values[order], self.shape[0])

    def __getitem__(self, rows: slice) -> "Sparse":
        start, stop, _ = rows.indices(self.shape[0])
        offsets = self.offsets[start : stop + 1]
        entries = slice(int(offsets[0]), int(offsets[-1]))
        return Sparse(offsets - offsets[0], self.columns[entries], self.values[entries], self.width)

    def with_values(self, values: Tensor) -> "Sparse":
        return Sparse(self.offsets, self.columns, values, self.width)

    def scaled(self, factors: Tensor) -> "Sparse":
        return self.with_values(self.values * factors[self.rows])

    def apply(self, dense: Tensor) -> Tensor:
        return embedding_bag(
            self.columns,
            dense,
            self.offsets,
            mode="sum",
            per_sample_weights=self.values,
            include_last_offset=True,
        )

    def apply_(self, dense: Tensor) -> Tensor:
        """The same for a square matrix, in place."""
        for span in column_spans(len(dense), dense.shape[1], dense.device):
            dense[:, span] = self.apply(dense[:, span].contiguous())
        return dense

    def dense_columns(self, span: slice) -> Tensor:
        part = self.T[span]
        dense = self.values.new_zeros(self.shape[0], part.shape[0])
        return dense.index_put_((part.columns, part.rows), part.values)

    def squared_lengths(self) -> Tensor:
        squares = self.with_values(self.values.square())
        return squares.apply(self.values.new_ones(self.width, 1))[:, 0]

    def __add__(self, other: Matrix) -> Matrix:
        if not isinstance(other, Sparse):
            return Matrix(self, other, is_sum=True)
        pairs = (self.rows, other.rows), (self.columns, other.columns), (self.values, other.values)
        rows, columns, values = map(torch.cat, pairs)
        return Sparse.from_entries(rows, columns, values, self.shape)

    def __matmul__(self, other: Matrix) -> Matrix:
        if not isinstance(other, Sparse):
            return Matrix(self, other)
        terms = int(other.offsets.diff()[self.columns].sum())
        if terms * SPARSE_TERM_COST > len(self.columns) * other.width:
            return Matrix(self, other)
        parts, room = [], block_size(self.device)
        for part in self.product_rows(other):
            parts.append(part)
            room -= len(part.columns)
            if room < 0:
                return Matrix(self, other)
        return Sparse.stack(parts)

    def product_rows(self, other: "Sparse") -> Iterator["Sparse"]:
        """The evaluated product with ``other``, some rows at a time."""
        for span in self.term_spans(other):
            rows, columns, left, right = self[span].terms(other)
            shape = span.stop - span.start, other.width
            yield Sparse.from_entries(rows, columns, left * right, shape)

    def term_spans(self, other: "Sparse") -> list[slice]:
        """Row blocks whose terms in the product with ``other`` fit in one block of work."""
        counts = torch.cat([self.offsets[:1], other.offsets.diff()[self.columns]])
        blocks = counts.cumsum(0)[self.offsets[:-1]] // max(block_size(self.device) // 16, 1)
        stops = blocks.unique_consecutive(return_counts=True)[1].cumsum(0).tolist()
        return [slice(*ends) for ends in pairwise([0, *stops])]

    def terms(self, other: "Sparse") -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Row, column and both factors of every term in the product with ``other``."""
        starts = other.offsets[self.columns]
        counts = other.offsets[self.columns + 1] - starts
        mine = torch.repeat_interleave(counts)
        theirs = (starts + counts - counts.cumsum(0))[mine]
        theirs += torch.arange(len(mine), device=self.device)
        return self.rows[mine], other.columns[theirs], self.values[mine], other.values[theirs]
