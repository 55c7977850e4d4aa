# SPDX-License-Identifier: Apache-2.0
"""`optimizer.state` as frameworks and users reach into it. Weight 1, gradient 1 and lr 0.1 unless
stated, so that each step takes off 0.1 and the first moment goes 0.1, 0.19, 0.271."""

import copy
from collections import defaultdict
from functools import partial, wraps
from operator import setitem

import pytest
import torch
from devices import foreign_alias
from torch.nn import Parameter
from torch.optim import AdamW
from twins import assert_same, holds, ones, parameters, signed_values, train

import fusestep
from fusestep.torch import FusedAdam, FusedLion, FusedMuon

# Each form has a dtype, options, a key of its state, and that key's value after n steps.
FORMS = {
    "plain": (torch.float32, {}, "exp_avg", lambda n: 1 - 0.9**n),
    "int8": (torch.float32, {"moments": "int8"}, "exp_avg", lambda n: 1 - 0.9**n),
    "master": (torch.bfloat16, {"master_weights": True}, "master_param", lambda n: 1 - n / 10),
    "remainder": (
        torch.bfloat16,
        {"master_weights": "remainder"},
        "master_param",
        lambda n: 1 - n / 10,
    ),
}


@pytest.fixture(params=FORMS)
def form(request):
    dtype, options, key, after = FORMS[request.param]
    param = ones(4096, dtype=dtype)

    def shows(tensor, value):
        tensor = signed_values(tensor, param)
        # 8-bit moments are rounded at random, and are right on average.
        return holds(tensor.mean(), value, 0.01) if "moments" in options else holds(tensor, value)

    return param, FusedAdam([param], lr=0.1, **options), key, after, shows


@pytest.mark.parametrize(
    ("keep", "read"),
    [
        (lambda state, param, key: state, lambda kept, param, key: kept[param][key]),
        (lambda state, param, key: state[param], lambda kept, param, key: kept[key]),
        (lambda state, param, key: state[param][key], lambda kept, *_: kept),
        (lambda state, param, key: state[param][key].data[:], lambda kept, *_: kept),
        (
            lambda state, param, key: foreign_alias(state[param][key]),
            lambda kept, *_: torch.as_tensor(kept),
        ),
    ],
    ids=["state", "entry", "tensor", "view", "foreign"],
)
def test_a_kept_reference_stays_current(form, keep, read):
    param, optimizer, key, after, shows = form
    optimizer.step()
    kept = keep(optimizer.state, param, key)
    for steps in 2, 3, 4:
        optimizer.step()
        assert shows(read(kept, param, key), after(steps))


def test_a_parameter_has_no_state_before_its_first_update(tmp_path):
    used, idle = ones(3), Parameter(torch.ones(3))
    optimizer = FusedAdam([used, idle], max_grad_norm=1.0)
    used.grad[0] = torch.inf
    optimizer.step()
    assert not optimizer.state
    used.grad[0] = 1
    optimizer.step()
    optimizer.save(tmp_path / "run.h5")
    optimizer.load(tmp_path / "run.h5")
    assert [id(param) for param in optimizer.state] == [id(used)]


@pytest.mark.parametrize("moments", ["full", "int8", "bfloat16"])
@pytest.mark.parametrize("is_kept", [False, True])
@pytest.mark.parametrize(
    "edit",
    [lambda m: m.data.zero_(), lambda m: setitem(foreign_alias(m.view(torch.uint8)), ..., 0)],
)
def test_edits_that_no_counter_shows_count(moments, is_kept, edit):
    param = ones(4096)
    optimizer = FusedLion([param], betas=(0.5, 0.5), moments=moments)
    optimizer.step()
    kept = optimizer.state[param]["exp_avg"] if is_kept else None
    optimizer.step()
    edit(kept if is_kept else optimizer.state[param]["exp_avg"])
    optimizer.state[param]["step"].data.fill_(7)
    optimizer.step()
    assert holds(optimizer.read_state(param, "exp_avg"), 0.5)
    assert optimizer.state[param]["step"] == 8


@pytest.mark.parametrize("master", [True, "remainder"])
@pytest.mark.parametrize(("value", "expected"), [(2, 1.875), (0, -0.125), (-torch.inf, -torch.inf)])
def test_a_master_starts_again_from_a_weight_edited_through_data(master, value, expected):
    param = ones(40, dtype=torch.bfloat16, value=4)
    optimizer = FusedLion([param], lr=2**-12, master_weights=master)
    optimizer.step()  # leaves a negative remainder
    param.data[7] = value
    optimizer.param_groups[0]["lr"] = 0.125
    optimizer.step()
    assert param[7].item() == expected
    assert optimizer.read_state(param, "master_param")[8].item() == 3.875 - 2**-12


@pytest.mark.parametrize("master", [True, "remainder"])
def test_an_edit_that_changes_nothing_keeps_the_master(master):
    param = ones(3, dtype=torch.bfloat16)
    optimizer = FusedAdam([param], lr=1e-3, master_weights=master)
    for _ in range(125):
        optimizer.step()
        with torch.no_grad():
            param.clamp_(-4, 4)
    assert holds(param, 0.875)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.full((3, 4), 0.5),
        lambda: torch.full((3, 4), 0.5, dtype=torch.bfloat16),
        lambda: torch.full((4, 3), 0.5).t(),
        lambda: torch.full((3, 8), 0.5)[:, ::2],
        lambda: torch.full((1,), 0.5).expand(3, 4),
    ],
    ids=["plain", "narrow", "transposed", "strided", "expanded"],
)
def test_a_tensor_that_a_framework_puts_there_is_taken_over(make):
    param = ones((3, 4))
    optimizer = FusedLion([param], betas=(0.5, 0.5))
    optimizer.state[param]["exp_avg"] = given = make()
    for expected in 0.75, 0.875:
        optimizer.step()
        assert optimizer.state[param]["exp_avg"] is given
        assert holds(given, expected)


def test_the_base_of_a_view_stays_current():
    param, flat = ones(4), torch.zeros(8)
    optimizer = FusedAdam([param])
    optimizer.state[param].update(exp_avg=flat[::2], exp_avg_sq=flat[1::2])
    optimizer.step()
    assert flat.tolist() == pytest.approx([0.1, 0.001] * 4)


def test_one_tensor_in_several_places_is_separated():
    params, zeros, count = [ones(3), ones(3)], torch.zeros(3), torch.tensor(0.0)
    optimizer = FusedAdam(params, lr=0.1)
    for param in params:
        optimizer.state[param] = {"step": count, "exp_avg": zeros, "exp_avg_sq": zeros}
    optimizer.step()
    params[1].grad = None
    optimizer.step()
    assert holds(params[0], 0.8) and holds(params[1], 0.9)
    assert [optimizer.state[param]["step"] for param in params] == [2, 1]


class Lookahead(torch.optim.Optimizer):
    """Imitates Lookahead only in how it shares its inner optimizer's state."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.param_groups, self.state, self.step = inner.param_groups, inner.state, inner.step


def test_a_wrapper_that_shares_the_state_saves_it(form):
    _, optimizer, key, after, shows = form
    wrapper = Lookahead(optimizer)
    for steps in 1, 2:
        wrapper.step()
        entry = wrapper.state_dict()["state"][0]
        assert entry.keys() >= {"step", "exp_avg", "exp_avg_sq"} and entry["step"] == steps
        assert shows(entry[key], after(steps))


def test_a_whole_state_is_taken_over_and_another_starts_afresh(form):
    param, optimizer, key, after, shows = form
    optimizer.state = shared = {}
    optimizer.step()
    assert optimizer.state is shared and shows(shared[param][key], after(1))
    optimizer.state = defaultdict(dict)
    optimizer.step()
    assert shows(optimizer.state[param]["exp_avg"], 0.1)
    assert optimizer.state[param]["step"] == 1


def test_two_optimizers_take_turns_on_one_state():
    param = ones(3)
    ours, theirs = FusedAdam([param], lr=0.1), AdamW([param], lr=0.1, weight_decay=0)
    ours.state = theirs.state
    for optimizer in ours, theirs, ours:
        optimizer.step()
    assert holds(param, 0.7) and holds(theirs.state[param]["exp_avg"], 0.271)


def test_state_through_a_wrapper_of_lightnings_kind(form):
    param, optimizer, key, after, shows = form

    class Wrapper:
        def __getattr__(self, name):
            return getattr(optimizer, name)

    wrapper = Wrapper()
    wrapper.__class__ = type("Both", (Wrapper, FusedAdam), {})
    saved = []
    for _ in range(3):
        optimizer.step()
        saved.append(wrapper.state_dict())
    assert [each["state"][0]["step"] for each in saved] == [1, 2, 3]
    assert shows(saved[1]["state"][0][key], after(2))
    wrapper.load_state_dict(saved[0])
    assert optimizer.state[param]["step"] == 1


def test_state_that_a_framework_holds_while_it_steps_one_group_at_a_time(form):
    param, first, key, after, shows = form
    first.add_param_group({"params": [ones(5, dtype=param.dtype)]})
    groups, held = first.param_groups, None
    for steps in 1, 2, 3:
        for group in groups:
            first.param_groups = [group]  # as DeepSpeed's ZeRO does
            first.step()
        held = first.state[param][key][:] if held is None else held
        assert shows(held, after(steps))


@pytest.mark.parametrize(
    "change",
    [lambda t: t.t(), lambda t: t[:3], lambda t: t[:, :3], lambda t: t._neg_view()],
    ids=["transposed", "rows", "columns", "negated"],
)
def test_a_new_view_at_the_old_address(change):
    models = [parameters(shapes=[(5, 5)]) for _ in "ab"]
    optimizers = [FusedAdam(models[0], weight_decay=0.01), AdamW(models[1])]
    train(optimizers, models, range(2))
    for optimizer, (param,) in zip(optimizers, models, strict=True):
        param.data = change(param.data)
        if param.shape != (5, 5):
            for key in "exp_avg", "exp_avg_sq":
                optimizer.state[param][key].data = change(optimizer.state[param][key].data)
    train(optimizers, models, range(2, 5))
    assert_same(*([o.state[m[0]]["exp_avg"]] for o, m in zip(optimizers, models, strict=True)))


def test_moments_of_another_shape_are_refused_until_they_are_mended():
    param = ones(4, dtype=torch.bfloat16)
    optimizer = FusedAdam([param], lr=0.125, master_weights=True)
    optimizer.step()
    param.data, param.grad = param.data[:3], None
    param.grad = torch.ones_like(param)
    with pytest.raises(ValueError, match=r"exp_avg of torch.float32 \(4,\), expected.*\(3,\)"):
        optimizer.step()
    entry = optimizer.state[param]
    entry.update({key: entry[key][:3] for key in ("exp_avg", "exp_avg_sq")})
    optimizer.step()
    assert holds(param, 0.75)


@pytest.mark.cpu(reason="a step does not wait to read a count on a GPU")
@pytest.mark.parametrize("count", [-1.0, torch.nan])
def test_a_count_that_is_none_is_refused(count):
    param = ones(1)
    optimizer = FusedAdam([param])
    optimizer.step()
    optimizer.state[param]["step"].fill_(count)
    with pytest.raises(ValueError, match="expected a count"):
        optimizer.step()


@pytest.mark.parametrize("count", [256, 2**24 - 1, 2**24, 2**31 - 1, 2**32])
@pytest.mark.parametrize("way", ["set_step", "group", "entry", "file"])
def test_a_large_count_goes_on_rising(count, way, tmp_path):
    param = ones(1)
    optimizer = FusedAdam([param])
    optimizer.step()
    if way == "group":
        optimizer.param_groups[0]["step"] = count
    elif way == "entry":
        optimizer.state[param]["step"] = count
    else:
        optimizer.set_step(count)
    if way == "file":
        optimizer.save(tmp_path / "run.h5")
        optimizer = FusedAdam([param])
        optimizer.load(tmp_path / "run.h5")
    for _ in range(3):
        optimizer.step()
    assert optimizer.state[param]["step"].item() == count + 3
    assert optimizer.state_dict()["state"][0]["step"].item() == count + 3


def test_a_state_dict_that_is_held_stays_a_snapshot(form):
    param, optimizer, key, after, shows = form
    optimizer.step()
    saved, live = optimizer.state_dict(), optimizer.state[param][key][:]
    optimizer.step()
    assert shows(saved["state"][0][key], after(1)) and saved["state"][0]["step"] == 1
    assert shows(live, after(2))

    view = optimizer.state_dict()["state"][0][key].detach()[:]
    optimizer.step()
    assert shows(view, after(2)) and shows(optimizer.state[param][key], after(3))


def test_a_state_dict_that_is_filled_in_place_counts_until_the_next_step():
    param = ones(3)
    optimizer = FusedLion([param], betas=(0.5, 0.5))
    optimizer.step()
    saved = optimizer.state_dict()
    saved["state"][0]["exp_avg"].fill_(3)
    optimizer.step()
    assert holds(saved["state"][0]["exp_avg"], 3)
    saved["state"][0]["exp_avg"].fill_(100)
    optimizer.step()
    assert holds(optimizer.state[param]["exp_avg"], 1.5)


@pytest.mark.parametrize("capturable", [False, True])
def test_a_groups_step_shows_and_sets_the_counts(capturable, device):
    early, late = ones(1), Parameter(torch.zeros(1))
    optimizer = FusedAdam([early, late], lr=1.0, capturable=capturable, max_grad_norm=100.0)
    group = optimizer.param_groups[0]
    for gradient in 1, torch.inf, 1:
        early.grad.fill_(gradient)
        optimizer.step()
    assert group["step"] == 2 and torch.is_tensor(group["step"]) == (capturable or device != "cpu")

    late.grad = torch.ones(1)
    optimizer.state[late].update(exp_avg=torch.ones(1), exp_avg_sq=torch.ones(1))
    group["step"] = 5000
    optimizer.step()
    assert holds(late, -((1 - 0.999**5001) ** 0.5))
    group["step"] += 10
    assert optimizer.state_dict()["state"][0]["step"] == 5011
    group["step"] += 10
    optimizer.step()
    assert (group["step"], optimizer.state[late]["step"]) == (5022, 5022)


def test_a_step_is_taken_from_a_new_group_but_not_from_a_copied_one():
    old = FusedAdam([{"params": [ones(1)], "step": 7}])
    old.step()
    assert old.param_groups[0]["step"] == 8
    new = FusedAdam([dict(group) for group in old.param_groups])
    new.step()
    assert new.param_groups[0]["step"] == 1


def test_param_groups_master_is_live():
    narrow, wide = ones(3, dtype=torch.bfloat16), ones(3)
    optimizer = FusedLion([narrow, wide], lr=2**-12, master_weights=True)
    (group,) = optimizer.param_groups_master
    masters = group["params"]
    assert [each.dtype for each in masters] == [torch.float32] * 2
    optimizer.step()
    assert all(holds(each, 1 - 2**-12, 0) for each in masters)

    masters[0].data.sub_(2**-12)
    optimizer.step()
    assert holds(masters[0], 1 - 3 * 2**-12, 0)
    masters[0] = torch.ones(3)
    optimizer.step()
    assert holds(optimizer.state[narrow]["master_param"], 1 - 2**-12, 0)
    optimizer.param_groups_master = [{"params": [torch.full((3,), 1 + 2**-10), None]}]
    optimizer.step()
    assert holds(optimizer.param_groups_master[0]["params"][0], 1 + 3 * 2**-12, 0)


def test_without_masters_param_groups_master_holds_none_and_starts_nothing():
    optimizer = FusedAdam([ones(1), ones(1)])
    assert optimizer.param_groups_master == [{"params": [None, None]}]
    assert not optimizer.state


def test_a_shallow_copy_shares_the_state():
    param = ones(1)
    first = FusedAdam([param], lr=0.1)
    first.step()
    copy.copy(first).step()
    first.step()
    assert holds(first.state[param]["exp_avg"], 0.271)


@pytest.mark.parametrize("moments", ["full", "int8", "bfloat16"])
def test_a_step_under_inference_mode_leaves_state_that_can_be_edited(moments):
    param = ones(4096)
    optimizer = FusedLion([param], betas=(0.5, 0.5), moments=moments)
    for _ in range(2):
        with torch.inference_mode():
            optimizer.step()
            assert holds(optimizer.read_state(param, "exp_avg"), 0.5)
        optimizer.state[param]["exp_avg"].zero_()


def test_an_entry_that_is_removed_within_a_window_still_gets_its_update():
    param = ones(1)
    make = partial(fusestep.torch.DistributedFusedLamb, gradient_accumulation_steps=2)
    optimizer = make([param], lr=0.1)
    optimizer.step()
    optimizer.state.clear()
    param.grad = None
    optimizer.step()
    assert holds(param, 0.9)


def stepped(steps=4, kind=FusedAdam, **options):
    param = ones(2, dtype=options.pop("dtype", torch.float32))
    optimizer = kind([param], lr=0.1, **options)
    for _ in range(steps):
        optimizer.step()
    return param, optimizer


def test_a_state_dict_that_is_filled_through_another_dictionary_counts():
    param, optimizer = stepped()
    flat = dict(optimizer.state_dict()["state"][0])
    flat["exp_avg"].zero_()
    optimizer.step()
    assert holds(optimizer.state[param]["exp_avg"], 0.1)


@pytest.mark.parametrize(
    "call", [lambda each: each.param_groups_master, lambda each: each.set_step(3)]
)
def test_an_average_starts_from_the_weight_before_its_first_update(call):
    average = fusestep.Average(decay=0.5)
    param, optimizer = stepped(
        0, FusedLion, dtype=torch.bfloat16, master_weights=True, average=average
    )
    call(optimizer)
    param.data.fill_(5)
    optimizer.step()
    assert holds(optimizer.state[param]["average"], 4.95)


def test_the_weights_come_back_after_the_state_was_cleared_during_a_swap():
    param, optimizer = stepped(average=fusestep.Average(decay=0.5))
    optimizer.swap_averages()
    optimizer.state.clear()
    optimizer.swap_averages()
    assert holds(param, 0.6)
    optimizer.step()
    assert optimizer.state[param]["step"] == 1


def test_a_loaded_count_of_a_late_group_counts():
    first, optimizer = stepped()
    late = ones(2)
    optimizer.add_param_group({"params": [late]})
    optimizer.step()
    saved = optimizer.state_dict()
    for group in saved["param_groups"]:
        group["step"] = 5000
    optimizer.load_state_dict(saved)
    optimizer.step()
    assert [optimizer.state[param]["step"] for param in (first, late)] == [5001, 5001]


def test_a_load_ends_a_maximize_that_was_set_since_the_save():
    param, optimizer = stepped(1, FusedLion)
    saved = optimizer.state_dict()
    optimizer.param_groups[0]["maximize"] = True
    optimizer.load_state_dict(saved)
    optimizer.step()
    assert holds(param, 0.8)


def test_hooks_run_once_for_a_subclass_that_wraps_step():
    class Wrapping(FusedAdam):
        @wraps(FusedAdam.step)
        def step(self, closure=None):
            return super().step(closure)

    _, optimizer = stepped(0, Wrapping)
    calls = []
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    optimizer.step()
    assert calls == [1]


def test_a_later_eps_counts_in_a_group_without_muon():
    param = ones(2)
    optimizer = FusedMuon([{"params": [param], "use_muon": False}], lr=0.1, weight_decay=0.0)
    optimizer.param_groups[0]["eps"] = 1.0
    optimizer.step()
    assert holds(param, 0.95)
