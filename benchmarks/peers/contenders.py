# SPDX-License-Identifier: Apache-2.0
"""Each library's step, in the fastest forms that it offers."""

import importlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from models import AVERAGE_DECAY, CLIP, DECAY, LR, gradients_of
from race import Contender
from torch.nn import Parameter
from torch.nn.utils import clip_grad_norm_, get_total_norm

import fusestep

Params = Sequence[Parameter]


def step_of(optimizer: Any, params: Params, reads_state: bool) -> Callable[[], object]:
    """A logger or a wrapper may look up every tensor of the state after each step."""

    def step_and_read() -> object:
        optimizer.step()
        return [list(optimizer.state[param].values()) for param in params]

    step: Callable[[], object] = step_and_read if reads_state else optimizer.step
    return step


def of_fusestep(
    kind: Callable[..., Any], params: Params, reads_state: bool = False, **options: Any
) -> Contender:
    optimizer = kind(params, lr=LR, **options)

    def weights() -> list[torch.Tensor]:
        if params[0].dtype == torch.float32:
            return list(params)
        if not optimizer.state:
            return [param.float() for param in params]
        return [optimizer.read_state(param, "master_param") for param in params]

    return Contender("FuseStep", step_of(optimizer, params, reads_state), weights)


def group_of(params: Params, rule: fusestep.Rule, **options: Any) -> fusestep.Group:
    group = fusestep.Group("all", rule, **options)
    for index, param in enumerate(params):
        group.add(str(index), param.detach(), param.grad)
    return group


def fusestep_lamb(params: Params) -> Contender:
    """Avoids the drop-in class, which also checks the gradients for overflow. optax does not."""
    group = group_of(params, fusestep.Lamb(lr=LR, weight_decay=DECAY))
    return Contender("FuseStep", fusestep.Optimizer([group]).step, lambda: params)


def pytorch_adamw(params: Params, reads_state: bool = False) -> Contender:
    optimizer = torch.optim.AdamW(params, lr=LR, weight_decay=DECAY, fused=True)
    return Contender("PyTorch fused", step_of(optimizer, params, reads_state), lambda: params)


def pytorch_clipped_adamw(params: Params, *, clips_in_kernel: bool) -> Contender:
    """The fused kernel can divide by a scale, which saves `clip_grad_norm_`'s second pass."""
    optimizer: Any = torch.optim.AdamW(params, lr=LR, weight_decay=DECAY, fused=True)

    def step() -> None:
        if clips_in_kernel:
            norm = get_total_norm(gradients_of(params), foreach=True)
            optimizer.grad_scale = ((norm + 1e-6) / CLIP).clamp(min=1)
        else:
            clip_grad_norm_(params, CLIP, foreach=True)
        optimizer.step()

    form = "grad_scale" if clips_in_kernel else "clip_grad_norm_"
    return Contender(f"PyTorch, {form}", step, lambda: params)


def pytorch_with_masters(params: Params, *, clips_in_kernel: bool) -> Contender:
    masters = [Parameter(param.detach().float()) for param in params]
    for master in masters:
        master.grad = torch.empty_like(master)
    inner = pytorch_clipped_adamw(masters, clips_in_kernel=clips_in_kernel)

    @torch.no_grad()
    def step() -> None:
        torch._foreach_copy_(gradients_of(masters), gradients_of(params))
        inner.step()
        torch._foreach_copy_(tuple(params), tuple(masters))

    return Contender(inner.name, step, inner.weights)


def fusestep_full_recipe(params: Params) -> Contender:
    """Clips, averages and zeroes the gradients. `fusestep.Optimizer` does all three in its step."""
    average = fusestep.Average(decay=AVERAGE_DECAY)
    group = group_of(params, fusestep.Adam(lr=LR, weight_decay=DECAY), average=average)
    optimizer = fusestep.Optimizer([group], clip_norm=CLIP)
    return Contender("FuseStep", partial(optimizer.step, zero_grad=True), lambda: params)


def pytorch_full_recipe(params: Params) -> Contender:
    inner = pytorch_clipped_adamw(params, clips_in_kernel=True)
    averages = [param.detach().clone() for param in params]

    @torch.no_grad()
    def step() -> None:
        inner.step()
        torch._foreach_lerp_(averages, list(params), 1 - AVERAGE_DECAY)
        torch._foreach_zero_(gradients_of(params))

    return Contender(inner.name, step, inner.weights)


def with_8_bit_moments(library: str, params: Params) -> Contender:
    """torchao compiles its step. It and bitsandbytes keep one scale for each 256 moments."""
    module = importlib.import_module(f"{library}.optim")
    return Contender(
        library, module.AdamW8bit(params, lr=LR, weight_decay=DECAY).step, lambda: params
    )


def of_deepspeed(name: str, params: Params) -> Contender:
    from deepspeed.ops.adam import DeepSpeedCPUAdam
    from deepspeed.ops.lion import DeepSpeedCPULion

    kind = {"CPUAdam": DeepSpeedCPUAdam, "CPULion": DeepSpeedCPULion}[name]
    optimizer = kind(params, lr=LR, weight_decay=DECAY)
    return Contender(f"DeepSpeed {name}", optimizer.step, lambda: params)


def of_optax(name: str, params: Params) -> Contender:
    """Compiled, with its buffers donated so that it can update in place."""
    import jax
    import numpy as np
    import optax

    rule = {"lion": partial(optax.lion, b2=0.999), "lamb": optax.lamb}[name](LR, weight_decay=DECAY)
    weights = [jax.numpy.array(param.detach().numpy()) for param in params]
    gradients = [jax.numpy.array(gradient.numpy()) for gradient in gradients_of(params)]
    state = rule.init(weights)

    def update(weights: Any, state: Any, gradients: Any) -> tuple[Any, Any]:
        updates, state = rule.update(gradients, state, weights)
        return optax.apply_updates(weights, updates), state

    compiled = jax.jit(update, donate_argnums=(0, 1))

    def step() -> None:
        nonlocal weights, state
        weights, state = jax.block_until_ready(compiled(weights, state, gradients))

    return Contender("optax", step, lambda: [torch.from_numpy(np.array(w)) for w in weights])


def pytorch_zero(params: Params) -> Contender:
    """Gradients are views of one buffer, as DistributedDataParallel can keep them."""
    from torch import distributed
    from torch.distributed.optim import ZeroRedundancyOptimizer

    flat = torch.cat(gradients_of(params))
    for param, part in zip(params, torch.split(flat, [len(p) for p in params]), strict=True):
        param.grad = part
    optimizer = ZeroRedundancyOptimizer(
        params,
        torch.optim.AdamW,
        parameters_as_bucket_view=True,
        lr=LR,
        weight_decay=DECAY,
        fused=True,
    )
    buckets = torch.split(flat, 25 << 18)  # DistributedDataParallel's 25 MiB
    ranks = distributed.get_world_size()

    def step() -> None:
        pending: list[Any] = [distributed.all_reduce(b.div_(ranks), async_op=True) for b in buckets]
        for work in pending:
            work.wait()
        optimizer.step()

    return Contender("PyTorch ZeRO", step, lambda: params)
