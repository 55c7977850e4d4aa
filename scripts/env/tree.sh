# SPDX-License-Identifier: Apache-2.0
# shellcheck shell=bash
# A Debian 13 tree in the user's cache folder: creating it and adding layers to it.
# Needs $checkout. Nothing is installed on the host.

cache=${FUSESTEP_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/fusestep}
tree=$cache/trixie
stamps=$tree/var/lib/fusestep
env_scripts=${checkout:?}/scripts/env
export FUSESTEP_CACHE=$cache

say() { echo "dev: $*" >&2; }
die() {
  say "$@"
  exit 1
}

host_release() { sed -n 's/^VERSION_CODENAME=//p' /etc/os-release; }

debian_mirror() {
  local mirror=${FUSESTEP_DEBIAN_MIRROR:-}
  if [[ -z $mirror ]] && grep -qx ID=debian /etc/os-release; then
    # shellcheck disable=SC2016  # apt's own placeholder
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' \
      "Release: $(host_release)" 'Component: main' | sed -n '/^cdrom/d; /debian\/*$/{p;q}')
  fi
  [[ -n $mirror ]] || die "no Debian mirror in apt's sources; set FUSESTEP_DEBIAN_MIRROR to one"
  echo "$mirror"
}

# private_apt SUITE TOOL ARG...: the host's apt and its settings, on lists of our own.
private_apt() {
  local state=$cache/apt/$1 tool=$2
  shift 2
  "$tool" -q -oDir::Etc::SourceList="$state/sources.list" -oDir::Etc::SourceParts=- \
    -oDir::State::Lists="$state/lists" -oDir::State::status=/dev/null -oDir::Cache="$state" \
    -oAPT::Sandbox::User=root -oAcquire::Retries=3 "$@"
}

update_lists() {
  local suite=$1 state=$cache/apt/$1 mirror
  mirror=$(debian_mirror)
  mkdir -p "$state/lists/partial"
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main" \
    >"$state/sources.list"
  private_apt "$suite" apt-get update --error-on=any
}

# unpack SUITE FOLDER PACKAGE...: replaces FOLDER with the packages' files.
unpack() {
  local suite=$1 folder=$2 downloads=$cache/downloads deb
  shift 2
  rm -rf "$downloads" "$folder"
  mkdir -p "$downloads" "$folder"
  (cd "$downloads" && private_apt "$suite" apt-get download "$@")
  for deb in "$downloads"/*.deb; do dpkg-deb -x "$deb" "$folder"; done
  rm -rf "$downloads"
}

# The runtime packages that PATTERN matches among a -dev package's dependencies in unstable,
# whose names change with each version.
runtime_of() {
  private_apt sid apt-cache depends "$1" | awk -v pattern="$2" '$1 == "Depends:" && $2 ~ pattern { print $2 }'
}

in_tree() { "$env_scripts/enter" --admin "$@"; }

apt_install() {
  local apt=(apt-get --yes -q --no-install-recommends)
  in_tree "${apt[@]}" update --error-on=any
  # Finish whatever an interrupted run left half done.
  in_tree dpkg --configure --pending || true
  in_tree "${apt[@]}" install --fix-broken
  in_tree "${apt[@]}" install "$@"
  in_tree apt-get clean
}

bootstrap() {
  local mirror as_root=(unshare --mount)
  command -v apt-get >/dev/null ||
    die "no Kokkos 4.5 or later found, and setting one up needs Debian; see docs/installing.md"
  if ((EUID != 0)); then
    as_root+=(--map-root-user --map-auto)
    "${as_root[@]}" true || die "set-up needs root, or user namespaces and the package uidmap"
  fi
  mirror=$(debian_mirror)
  update_lists "$(host_release)"
  unpack "$(host_release)" "$cache/mmdebstrap" mmdebstrap
  {
    apt-config dump | grep -E '^Acquire::(https?|Check-|Force|Languages)' | grep -v ' "";$' || true
    echo 'Acquire::Retries "3"; APT::Sandbox::User "root";'
    echo 'Acquire::https::CaInfo "/etc/ssl/certs/ca-certificates.crt";'
  } >"$cache/apt.conf"
  "${as_root[@]}" rm -rf --one-file-system "$tree"
  "${as_root[@]}" "$cache/mmdebstrap/usr/bin/mmdebstrap" --mode=root --variant=apt \
    --aptopt="$cache/apt.conf" --dpkgopt=force-unsafe-io \
    --keyring=/usr/share/keyrings/debian-archive-keyring.gpg trixie "$tree" "$mirror"
  echo 'Acquire::https::CaInfo "/etc/host-certificates.crt";' >"$tree/etc/apt/apt.conf.d/99zhost"
  mkdir "$stamps"
}

# A layer is done once its stamp holds the checksum of its script, package list included.
layer_checksum() { sha256sum <"$env_scripts/layers/$1.sh"; }
has_layer() { grep -qsxF "$(layer_checksum "$1")" "$stamps/$1"; }

add_layer() {
  local name=$1
  [[ -f $env_scripts/layers/$name.sh ]] || die "no layer '$name' in scripts/env/layers"
  if has_layer "$name"; then return; fi
  mkdir -p "$cache"
  (
    flock --nonblock 9 || { say "waiting for another set-up" && flock 9; }
    if has_layer "$name"; then exit; fi
    if [[ ! -d $stamps ]]; then
      say "creating a Debian 13 tree in $tree"
      bootstrap
    fi
    say "adding the layer '$name'"
    # shellcheck disable=SC1090
    (source "$env_scripts/layers/$name.sh")
    layer_checksum "$name" >>"$stamps/$name"
  ) 9>"$cache/lock" </dev/null >&2
}
