# SPDX-License-Identifier: Apache-2.0
"""FusedSOAP, and FusedMuon's stacks and products."""

import copy
import io
import pickle

import pytest
import torch
from devices import DEVICE
from torch.nn import Parameter

import fusestep
from fusestep.torch import FusedMuon, FusedSOAP

pytestmark = pytest.mark.skipif(
    "LAPACK: yes" not in fusestep.build_info() or "HDF5: no" in fusestep.build_info(),
    reason="they need LAPACK and HDF5",
)


def params_of(*shapes, dtype=torch.float32):
    return [Parameter(torch.zeros(shape, dtype=dtype, device=DEVICE)) for shape in shapes]


def train(optimizer, steps):
    params = optimizer.param_groups[0]["params"]
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for param in params:
            param.grad = torch.randn(param.shape, generator=generator).to(param)
        optimizer.step()
    return [param.detach().clone() for param in params]


def are_equal(first, second):
    return all(map(torch.equal, first, second))


def test_soap_first_moves_along_the_singular_vectors():
    (param,) = params_of((5, 8), dtype=torch.float64)
    train(FusedSOAP([param], lr=0.1), [0])
    left, _, right = torch.linalg.svd(param.grad, full_matrices=False)
    torch.testing.assert_close(param.detach(), -0.1 * left @ right, atol=1e-6, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("way", ["state_dict", "pickle", "file"])
def test_soap_resumes_to_the_bit(way, dtype, tmp_path):
    def make():
        params = params_of((7, 5), (2, 3, 4), (6,), (1, 1, 4), (0, 3), dtype=dtype)
        params.append(Parameter(params[0].detach().clone().T))
        return FusedSOAP(params, precondition_frequency=2, max_block_size=4, matrices="stack")

    first, second = make(), make()
    weights = train(first, range(3))
    if way == "state_dict":
        torch.save(first.state_dict(), stream := io.BytesIO())
        second.load_state_dict(torch.load(io.BytesIO(stream.getvalue())))
        for param, weight in zip(second.param_groups[0]["params"], weights, strict=True):
            param.data.copy_(weight)
    elif way == "pickle":
        second = pickle.loads(pickle.dumps(first))
    else:
        first.save(tmp_path / "file.h5")
        second.param_groups[0]["matrices"] = None  # the file says
        second.load(tmp_path / "file.h5")
    assert are_equal(train(first, range(3, 6)), train(second, range(3, 6)))


def test_soaps_state_holds_its_factors_in_its_bases():
    (param,) = params_of((4, 6), dtype=torch.float64)
    optimizer = FusedSOAP([param])
    train(optimizer, [0])
    for side, gram in ("row", param.grad @ param.grad.T), ("column", param.grad.T @ param.grad):
        basis = optimizer.read_state(param, f"{side}_basis")[0, 0, 0]
        factor = optimizer.state[param][f"{side}_factor"][0, 0, 0]
        torch.testing.assert_close(basis.T @ factor @ basis, gram)
    optimizer.param_groups[0]["max_block_size"] = 2
    with pytest.raises(fusestep.Error, match="max_block_size"):
        optimizer.step()


@pytest.mark.parametrize("kind", [FusedMuon, FusedSOAP])
def test_three_axes_must_be_named_unless_they_are_a_vector(kind):
    unsaid, said = kind(params_of((4, 16, 24))), kind(params_of((4, 16, 24)), matrices="stack")
    with pytest.raises(fusestep.Error, match=r"stack.*filter"):
        train(unsaid, [0])
    unsaid.param_groups[0]["matrices"] = "stack"
    assert are_equal(train(unsaid, [0]), train(said, [0]))
    (token,), (vector,) = (train(kind(params_of(shape)), [0, 1]) for shape in ((1, 1, 64), (64,)))
    assert torch.equal(token.flatten(), vector)


def iterated(gradient, dtype):
    """The iteration of torch.optim.Muon, which has it in bf16."""
    x = gradient.to(dtype)
    x = x / x.norm()
    for _ in range(5):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.double()


@pytest.mark.parametrize("shape", [(24, 40), (128, 128), (128, 256)])
@pytest.mark.parametrize("fall", [0, 1, 2])
def test_muons_bf16_error_is_at_most_twice_that_of_pytorchs_iteration(shape, fall):
    generator = torch.Generator().manual_seed(fall)
    left, right = (torch.randn(n, shape[0], generator=generator) for n in shape)
    gradient = (left / torch.arange(1, shape[0] + 1) ** fall) @ right.T
    (param,) = params_of(shape)
    param.grad = gradient.to(DEVICE)
    FusedMuon([param], lr=1, momentum=0, products="bfloat16").step()
    exact, ours = iterated(gradient, torch.float64), -param.detach().cpu().double()
    assert torch.dist(ours, exact) <= 2 * torch.dist(iterated(gradient, torch.bfloat16), exact)
    assert torch.linalg.matrix_norm(ours, 2) <= 1.3


def test_muon_goes_on_from_the_first_releases_state_as_that_did(tmp_path):
    shapes = (64, 64), (2, 3, 4), (1, 1, 8)
    former = FusedMuon([{"params": params_of(*shapes), "use_muon": True}], products="full")
    former.param_groups[0]["matrices"] = "filter"
    weights = train(former, [0])
    saved = copy.deepcopy(former.state_dict())
    for key in "products", "matrices", "use_muon":
        del saved["param_groups"][0][key]
    saved["param_groups"][0]["fusestep_steps"] = 1

    for step in 1, 2:  # and from its own state_dict after that
        resumed = FusedMuon([Parameter(weight) for weight in weights])
        resumed.load_state_dict(saved)
        weights = train(resumed, [step])
        assert are_equal(weights, train(former, [step]))
        saved = copy.deepcopy(resumed.state_dict())
    resumed.save(tmp_path / "file.h5")
    (again := FusedMuon(params_of(*shapes))).load(tmp_path / "file.h5")
    assert are_equal(train(again, [3]), train(former, [3]))
