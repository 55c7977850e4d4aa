# SPDX-License-Identifier: Apache-2.0
# shellcheck shell=bash
# clang-tidy 22 is the first that skips system headers, where older ones spend most of their time.
apt_install clang-tidy-22 clang-format-22 libomp-22-dev shellcheck python3-venv
in_tree python3 -m venv --clear --system-site-packages /opt/linters
in_tree /opt/linters/bin/pip install --no-cache-dir ruff==0.17.8 mypy==2.5.0
for tool in clang-tidy clang-format run-clang-tidy; do
  ln -s "/usr/bin/$tool-22" "${tree:?}/opt/linters/bin/$tool"
done
