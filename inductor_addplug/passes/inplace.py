"""When a scatter may overwrite its base.

Stock lets an operator overwrite any input that the graph copies into at its end. That is wrong if
the result outlives that copy, or if the copy reads the result at other places than it writes.
"""

from collections.abc import Collection, Iterable

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_leaves

from ..graph.building import call
from ..graph.nodes import aliases, has_gaps, reached, readers, value
from ..workarounds.returned_views import outputs_that_view_inputs

aten = torch.ops.aten


def may_overwrite_base(scatter: Node, scatters: Collection[Node]) -> bool:
    """Stock then checks that nothing else needs the base. `scatters` are all that we lower."""
    donors = reached([scatter], _memory_donors)
    write_backs = [copy for source in donors for copy in copies_into(source)]
    # The result must become the input's new value, unchanged or through further scatters.
    while write_backs:
        users = (user for user in readers(scatter) if user.target is not aten.sym_size.int)
        last = max(users, default=scatter)
        if write_backs == [last] and last.args[1] is scatter:
            break
        is_link = last in scatters or last.target is aten.clone.default
        if not is_link or last is scatter or last.args[0] is not scatter:
            return False
        scatter = last
    return True


def copy_returned_part(scatter: Node) -> None:
    """Stock drops the `clone` in `table.index_add_(...)[:n].clone()`, and this puts it back.

    Otherwise the part would outlive the update of the input, and the whole table would be copied.
    """
    output = scatter.graph.output_node()
    write_backs = [user for user in scatter.users if user.target is aten.copy_.default]
    returned = [alias for alias in aliases(scatter) if output in alias.users]
    if not write_backs or len(returned) != 1 or outputs_that_view_inputs():
        return
    (part,) = returned
    # Only such a part has the strides and the offset that its copy would have.
    is_like_copy = not has_gaps(part) and statically_known_true(value(part).storage_offset() == 0)
    if part is not scatter and is_like_copy and part < write_backs[0]:
        output.replace_input_with(part, call(part.next, part, aten.clone.default, part))


def copies_into(node: Node) -> list[Node]:
    """Only an input is written to, or a reshape that stands for one."""
    return [u for u in node.users if u.target is aten.copy_.default and u.args[0] is node]


def _memory_donors(node: Node) -> Iterable[Node]:
    """The nodes in whose memory Inductor might compute this one."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return node.all_input_nodes
    if torch.Tag.pointwise in node.target.tags:
        return ()
    return [first for first in tree_leaves(node.args[:1]) if isinstance(first, Node)]
