# SPDX-License-Identifier: Apache-2.0
# shellcheck shell=bash
# The current peers, in an environment of their own. It sees the mpi4py of the layer bindings.
in_tree python3 -m venv --clear --system-site-packages /opt/peers
in_tree /opt/peers/bin/pip install --no-cache-dir --no-compile --use-pep517 --upgrade \
  torch deepspeed jax optax matplotlib transformers torchao bitsandbytes schedulefree
