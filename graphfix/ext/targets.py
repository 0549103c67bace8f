"""What a target runs, and how its kernels differ from the CPU's."""

from graphfix.targets.converter import FAULT, GUARDED, UNTRIED
from graphfix.targets.memory import in_host_memory
from graphfix.targets.quirks import Quirk
from graphfix.targets.target import Fallback, Obstacle, Target
from graphfix.targets.tpu import CLUSTER, HOST_BLOCK
from graphfix.targets.xla import UNCOMPILED, live_device_type
