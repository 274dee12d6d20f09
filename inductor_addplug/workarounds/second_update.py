"""An update in place is not fused with code that reads other places of the same buffer.

Stock checks this by the buffer's first name. After one update the reads go by another name, so
stock misses them, and programs then overwrite what others have yet to read.
"""

from typing import Any

from torch._inductor.dependencies import MemoryDep

from . import faults


def would_race(reader: Any, updater: Any) -> bool:
    """Both are nodes of the scheduler, in their order."""
    if not faults.SECOND_UPDATE.is_present:
        return False
    renames = reader.scheduler.mutation_real_name
    return any(
        (read.index, read.size) != (write.index, write.size)
        for write in updater.read_writes.writes
        if isinstance(write, MemoryDep) and write.name in renames
        for read in reader.read_writes.reads
        if isinstance(read, MemoryDep) and renames.get(read.name) == renames[write.name]
    )
