"""Multi-head and grouped-query attention."""

from typing import Literal

from colibrid.extensions import kernels
from colibrid.extensions.kernels import Products, Span
from colibrid.families.blocks.basic import Norm, Rope, linear, residual_norm
from colibrid.families.blueprint import Blueprint


class Attention:
    def __init__(
        self,
        model: Blueprint,
        layer: int,
        rope: Rope,
        *,
        qk_norm: Literal["head", "whole"] | None = None,
        clip: float | None = None,
        scale: float | None = None,
        output_bias: bool = True,  # if the config's `attention_bias` is set
        output_scale: float = 1,
    ) -> None:
        config, prefix = model.config, f"model.layers.{layer}.self_attn"
        size, bias = config.head_size, config.attention_bias
        self.heads, self.kv_heads = config.num_attention_heads, config.kv_heads
        self.rope, self.clip, self.scale = rope, clip, scale or size**-0.5
        self.attend = model.family.kernels.attention
        self.q = model.scratch("q", self.heads * size)
        self.k = model.scratch("k", self.kv_heads * size)
        self.v = model.scratch("v", self.kv_heads * size)
        self.mixed = model.scratch("mixed", self.heads * size)
        self.keys = model.plane(self.kv_heads, size, transposed=True)
        self.values = model.plane(self.kv_heads, size)

        self.norm = residual_norm(model, f"model.layers.{layer}.input_layernorm")
        parts = {"q": self.q, "k": self.k, "v": self.v}
        self.project = Products(
            *(linear(model, f"{prefix}.{n}_proj", model.normed, parts[n], bias=bias) for n in parts)
        )
        self.qk_norms = [
            Norm(model, f"{prefix}.{n}_norm", parts[n], parts[n], size=size if qk_norm == "head" else 0)
            for n in ("qk" if qk_norm else "")
        ]
        self.output = Products(
            linear(model, f"{prefix}.o_proj", self.mixed, model.residual, bias=bias and output_bias, scale=output_scale)
        )

    def __call__(self, span: Span) -> None:
        cpu = span.cpu
        self.norm(cpu)
        self.project(cpu)
        for norm in self.qk_norms:
            norm(cpu)
        if self.clip is not None:
            for part in (self.q, self.k, self.v):
                kernels.clamp(part, self.clip)
        self.rope(cpu, self.q, self.heads)
        self.rope(cpu, self.k, self.kv_heads)
        kernels.store(span, self.k, self.keys)
        kernels.store(span, self.v, self.values)
        self.attend(span, self.q, self.mixed, self.keys, self.values, self.scale)
        self.output(cpu)
