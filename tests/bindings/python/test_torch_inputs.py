# SPDX-License-Identifier: Apache-2.0
"""The inputs with which the installed PyTorch tests its own Adam, AdamW and SGD."""

import warnings
from copy import deepcopy
from functools import partial

import pytest
import torch
from torch.nn import Parameter
from torch.optim import SGD, Adam, AdamW
from twins import assert_same, assert_same_state, parameters

from fusestep.torch import FusedAdam, FusedSGD

with torch.random.fork_rng(), warnings.catch_warnings(action="ignore"):
    from torch.testing._internal import common_optimizers

OURS = {
    Adam: partial(FusedAdam, adam_w_mode=False),
    AdamW: partial(FusedAdam, weight_decay=0.01),
    SGD: FusedSGD,
}
INFOS = {info.optim_cls: info for info in common_optimizers.optim_db if info.optim_cls in OURS}
# PyTorch refuses mixed betas with this message. The first release took them, so they still work.
MIXED_BETAS = "betas must be either both floats or both Tensors"


def inputs(list_of):
    """Lists PyTorch's inputs for the CPU and for a GPU, which differ only in their keywords."""
    return [
        pytest.param(peer, each, id=f"{peer.__name__}-{device}-{index}")
        for peer, info in INFOS.items()
        for device in ("cpu", "cuda")
        for index, each in enumerate(list_of(device, info))
    ]


def good(device, info):
    return common_optimizers._get_optim_inputs_including_global_cliquey_kwargs(device, None, info)


def bad(device, info):
    with pytest.MonkeyPatch.context() as patch:  # the list for a GPU makes a tensor there
        patch.setattr(torch, "empty", lambda *_, **__: torch.zeros(()))
        patch.setattr(torch, "randn", lambda *_, **__: torch.zeros(1))
        return info.optim_error_inputs_func(device, torch.float32)


def assert_trains_as(peer, keywords, dtype):
    models = [parameters(dtype, [(), (0,), (7,), (3, 5)]) for _ in "ab"]
    # The peer runs without the keywords that pick PyTorch's kernels, as some of those need a GPU.
    # It also gets floats in place of tensor settings, which would round to fp32.
    plain = {k: v for k, v in keywords.items() if k not in ("foreach", "fused", "capturable")}
    if "betas" in plain:
        plain["betas"] = tuple(map(float, plain["betas"]))
    plain = {key: float(value) if torch.is_tensor(value) else value for key, value in plain.items()}
    optimizers = [OURS[peer](models[0], **deepcopy(keywords)), peer(models[1], **plain)]
    source = torch.Generator().manual_seed(1)
    for _ in range(5):
        for ours, theirs in zip(*models, strict=True):
            ours.grad = torch.randn(ours.shape, dtype=dtype, generator=source)
            theirs.grad = ours.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert_same(*models, tolerance=1e-13)
    for ours, theirs in zip(*models, strict=True):
        expected = optimizers[1].state[theirs]
        found = {key: optimizers[0].state[ours][key] for key in expected}
        assert_same_state(found, expected, rtol=1e-13, atol=1e-13, check_dtype=False)


@pytest.mark.parametrize(("peer", "given"), inputs(good))
def test_a_good_input_trains_as_in_pytorch(peer, given):
    if given.kwargs.get("differentiable"):
        with pytest.raises(RuntimeError, match="differentiable"):
            OURS[peer](parameters(), **given.kwargs)
        return
    for dtype in torch.float64, torch.complex128:
        assert_trains_as(peer, given.kwargs, dtype)


@pytest.mark.parametrize(("peer", "given"), inputs(bad))
def test_a_bad_input_is_refused_as_in_pytorch(peer, given):
    arguments = given.optimizer_error_input
    if given.error_regex == MIXED_BETAS:
        assert_trains_as(peer, arguments.kwargs, torch.float64)
        return
    params = [Parameter(torch.ones(1))] if arguments.params is None else arguments.params
    expect = pytest.warns if issubclass(given.error_type, Warning) else pytest.raises
    with expect(given.error_type, match=given.error_regex):
        optimizer = OURS[peer](params, **arguments.kwargs)
        if given.error_on == common_optimizers.OptimizerErrorEnum.STEP_ERROR:
            optimizer.step()


@pytest.mark.parametrize("moments", ["full", "int8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_a_parameter_with_gaps_is_updated_in_place_and_resumes(dtype, moments):
    torch.manual_seed(0)
    field = torch.randn(84, 74, dtype=dtype)
    before = field.clone()
    inside = torch.nn.Parameter(field[2:-2, 2:-2].T)
    dense = torch.nn.Parameter(inside.detach().clone())
    optimizers = [FusedAdam([each], lr=0.1, moments=moments) for each in (inside, dense)]
    for _ in range(3):
        gradient = torch.randn(70, 80, dtype=dtype)
        for param, optimizer in zip((inside, dense), optimizers, strict=True):
            param.grad = gradient.conj()
            optimizer.step()
        saved = deepcopy(optimizers[1].state_dict())
        optimizers[0] = FusedAdam([inside], lr=0.1, moments=moments)
        optimizers[0].load_state_dict(saved)
    assert torch.equal(inside, dense)
    assert not torch.equal(field, before)
    field[2:-2, 2:-2] = before[2:-2, 2:-2]
    assert torch.equal(field, before)
