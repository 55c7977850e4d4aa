# SPDX-License-Identifier: Apache-2.0
# shellcheck shell=bash
# The peers of SOAP, in the environment of the layer peers. heavyball compiles its step.
apt_install python3-dev
in_tree /opt/peers/bin/pip install --no-cache-dir --no-compile emerging-optimizers==0.3.0 \
  heavyball pytorch-optimizer
