"""Constants, static shapes and symbolic sizes."""

from graphfix.analysis.axes import PRODUCTS, Dim, Dims, Symbol, has_layout
from graphfix.analysis.constants import constant_of
from graphfix.analysis.demanded_sizes import demanded_sizes_of, width_of
from graphfix.analysis.folding import (
    FOLDED_TYPES,
    FOLDS,
    MAX_ELEMENTS,
    Symbolic,
    elements,
    fold,
    measure,
)
from graphfix.analysis.shapes import (
    needs_fixed_sizes,
    settle_shapes,
    shape_of,
    shapes_in_any_branch,
    variable_spec,
)
from graphfix.analysis.sizes import SymbolicSizes, sizes_of
