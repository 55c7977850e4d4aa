# SPDX-License-Identifier: Apache-2.0
"""Puts the library's errors into the words of the PyTorch classes."""

import re
from collections.abc import Mapping

from .. import Error

_OURS = {
    "clip_norm": "max_grad_norm",
    "first_moment": "exp_avg",
    "second_moment": "exp_avg_sq",
    "max_second_moment": "max_exp_avg_sq",
    "largest_rate": "lr_max",
    "master is": "master_weights is",
    "master set to": "master_weights set to",
    "beta1": "betas[0]",
    "beta2": "betas[1]",
    "decoupled_decay": "decoupled_weight_decay",
    "adjust_lr": "adjust_lr_fn",
    "ns_a": "ns_coefficients[0]",
    "ns_b": "ns_coefficients[1]",
    "ns_c": "ns_coefficients[2]",
    "accumulation.calls": "gradient_accumulation_steps",
    "ranks_per_node": "nproc_per_node",
    "clip_before_reduction": "clip_after_allreduce=False",
}
# A user's names and paths stay as they are.
_WORD = re.compile(
    r'group "group(\d+)(?:\.adamw)?"|"[^"]*"|\S*/\S*|\b(' + "|".join(map(re.escape, _OURS)) + r")\b"
)


def reword(error: Error, of_class: Mapping[str, str]) -> None:
    def ours(found: re.Match[str]) -> str:
        if found[1] is not None:
            return f"param_groups[{found[1]}]"
        return of_class.get(found[0], _OURS.get(found[0], found[0]))

    error.args = (_WORD.sub(ours, str(error)),)
