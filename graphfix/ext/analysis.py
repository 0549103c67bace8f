"""What runs, where, with what effects, and which line it came from."""

from graphfix.analysis.boundaries import crossings, is_call
from graphfix.analysis.captures import captured_device
from graphfix.analysis.effects import CACHE, changes_state, effects_within, is_check, nodes_within
from graphfix.analysis.housekeeping import housekeeping
from graphfix.analysis.provenance import frames_of, source_line, users_node
from graphfix.analysis.reachability import (
    ancestors,
    called_graphs,
    callers,
    device_of,
    live_nodes,
    on_host,
    per_graph,
    reachable_graphs,
    topological,
)
