"""What is known of each op, and tables of a pass's rules by op."""

from graphfix.ops.handlers import for_ops, joined
from graphfix.ops.nodes import ignores_bad_indices, may_fail, misstates_shapes, product_axes
from graphfix.ops.record import Fails, Family
from graphfix.ops.table import facts, ops_of
