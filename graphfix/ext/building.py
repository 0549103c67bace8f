"""For TensorFlow code that is traced and put in a node's place."""

from graphfix._tf_private import current_device, is_traced_in_a_loop
from graphfix.custom_ops import fused
from graphfix.engine.checks import current_target
from graphfix.engine.fragments import EMITTED, identity_of, trace_function
from graphfix.engine.guards import GUARDS_SIZE, allocated_sizes
from graphfix.engine.splicing import Spliced, inline
from graphfix.engine.substitution import has_fused_kernels
from graphfix.ir.emitting import emit, emit_op, tagged, tagging
