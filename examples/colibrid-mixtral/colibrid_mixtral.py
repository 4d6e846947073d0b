"""Mixtral: grouped-query attention, and a softmax router whose top-k is renormalised."""

from functools import partial

from colibrid.extensions import kernels
from colibrid.families.blocks.attention import Attention
from colibrid.families.blocks.basic import Rope, decoder, residual_norm
from colibrid.families.blocks.feed_forward import LinearRouter
from colibrid.families.blueprint import Blueprint
from colibrid.families.config import Positive, SoftmaxMoeConfig, refuse
from colibrid.families.family import CapDefaults, Family, Kernels, Layer, Network
from colibrid.families.tensors import Source


class MixtralConfig(SoftmaxMoeConfig, kw_only=True):
    rope_theta: Positive = 1e6
    sliding_window: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sliding_window is not None and self.sliding_window < self.max_position_embeddings:
            raise refuse("sliding_window", self.sliding_window)


def expert_sources(config: MixtralConfig, moe: str, expert: int) -> tuple[Source, Source, Source]:
    """Gate, up and down."""
    prefix, width, hidden = f"{moe}.experts.{expert}", config.intermediate_size, config.hidden_size
    return (
        Source(f"{prefix}.w1.weight", (width, hidden)),
        Source(f"{prefix}.w3.weight", (width, hidden)),
        Source(f"{prefix}.w2.weight", (hidden, width)),
    )


def build(config: MixtralConfig, model: Blueprint) -> Network:
    rope = Rope(model, config.head_size)

    def layer(number: int) -> Layer:
        moe = f"model.layers.{number}.block_sparse_moe"
        model.experts(number, config.experts, config.intermediate_size, partial(expert_sources, config, moe))
        return Layer(
            attention=Attention(model, number, rope),
            norm=residual_norm(model, f"model.layers.{number}.post_attention_layernorm"),
            router=LinearRouter(model, f"{moe}.gate", config.experts, renormalise=True),
        )

    return decoder(model, rope, [layer(number) for number in range(config.num_hidden_layers)])


FAMILY = Family(
    name="mixtral",
    config=MixtralConfig,
    build=build,
    caps=CapDefaults(floor=1, preferred=4),
    kernels=Kernels(attention=kernels.attend_heads, router=kernels.route_softmax),
)
