"""The layouts that a model can take."""

from dataclasses import replace

from isoshard.errors import InputError
from isoshard.mesh.layout import Layout
from isoshard.model.architecture import Architecture


def layout_fault(
    layout: Layout, arch: Architecture, interleave: int, teacher: Architecture | None = None
) -> str | None:
    if fault := _fault(layout, arch, interleave):
        return f"the model {fault}"
    if teacher:  # To one without experts, ``ep`` is one more axis of replicas.
        fault = _fault(layout if teacher.traits.routers else replace(layout, ep=1), teacher, interleave)
    return f"the teacher {fault}" if fault else None


def _fault(layout: Layout, arch: Architecture, interleave: int) -> str | None:
    heads, layers = arch.traits.heads or layout.ranks, len(arch.layers)
    experts = min((routing.experts for routing in arch.traits.routers.values()), default=0)
    if layout.grid[1] * layout.ulysses > heads:
        by_heads = Layout(tp=layout.tp, tp_rows=layout.tp_rows, ulysses=layout.ulysses)
        return f"has {heads} query heads, so {by_heads} would leave a rank with none"
    if layout.pp > layers:
        return f"has {layers} layers, so pp={layout.pp} would leave a rank with none"
    if layout.ep > max(experts, 1):
        return f"has {experts} experts, so ep={layout.ep} would leave a rank with none"
    if layout.pp > 1 and layout.pp * interleave > layers:
        return (
            f"has {layers} layers, too few for {interleave} stages on each rank, "
            f"so interleave at most {layers // layout.pp}"
        )
    return None


def require_layout(
    layout: Layout, arch: Architecture, interleave: int = 1, teacher: Architecture | None = None
) -> None:
    """Refuse a layout that this model cannot train under, naming some that it can."""
    if cause := layout_fault(layout, arch, interleave, teacher):
        heads = min(model.traits.heads or 1 for model in (arch, teacher or arch))
        sizes = [tp for tp in range(min(heads, layout.ranks), 0, -1) if layout.ranks % tp == 0]
        working = [*(Layout(tp=tp, dp=layout.ranks // tp) for tp in sizes[:3]), Layout(cp=layout.ranks)]
        raise InputError(
            f"layout {layout}: {cause}; on {layout.ranks} ranks use {' or '.join(map(str, working))}"
        )
