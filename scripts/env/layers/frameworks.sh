# SPDX-License-Identifier: Apache-2.0
# shellcheck shell=bash
# The training stacks that the layer peers lacks, in its environment.
in_tree /opt/peers/bin/pip install --no-cache-dir --no-compile accelerate lightning
