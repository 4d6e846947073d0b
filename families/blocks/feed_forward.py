"""Dense MLPs, routers, and the usual names of routed experts."""

from colibrid.extensions.kernels import Cpu, Picks, Product, Products, Steps
from colibrid.families.blocks.basic import linear
from colibrid.families.blueprint import Blueprint
from colibrid.families.tensors import Source


class Mlp(Steps):
    """residual += down(silu(gate x) * up x)"""

    def __init__(self, model: Blueprint, prefix: str, width: int) -> None:
        inner = model.scratch("mlp", width)
        gate, up = (model.matrix(f"{prefix}.{n}_proj.weight", width, model.normed.width) for n in ("gate", "up"))
        self.add(Products(Product(up, model.normed, inner, gate=gate)), Cpu)
        self.add(Products(linear(model, f"{prefix}.down_proj", inner, model.residual)), Cpu)


class LinearRouter(Steps):
    """Float32 logits, then the family's routing kernel. `extra` is passed on to that kernel."""

    def __init__(
        self, model: Blueprint, name: str, experts: int, *extra: object, renormalise: bool, scale: float = 1
    ) -> None:
        logits = model.scratch("router", experts)
        weight = model.matrix(f"{name}.weight", experts, model.normed.width, role="exact")
        self.add(Products(Product(weight, model.normed, logits)), Cpu)
        self.add(model.family.kernels.router, Cpu, logits, Picks, renormalise, scale, *extra)


def separate_experts(model: Blueprint, layer: int, count: int, width: int) -> None:
    """Declares experts that have three tensors each."""
    hidden = model.config.hidden_size

    def sources(expert: int) -> tuple[Source, Source, Source]:
        prefix = f"model.layers.{layer}.mlp.experts.{expert}"
        return (
            Source(f"{prefix}.gate_proj.weight", (width, hidden)),
            Source(f"{prefix}.up_proj.weight", (width, hidden)),
            Source(f"{prefix}.down_proj.weight", (hidden, width)),
        )

    model.experts(layer, count, width, sources)
