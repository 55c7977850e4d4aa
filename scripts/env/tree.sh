# SPDX-License-Identifier: Apache-2.0
# shellcheck shell=bash
# A Debian 13 tree in the user's cache folder: creating it and adding layers to it.
# Needs $checkout. Nothing is installed on the host.

cache=${FUSESTEP_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/fusestep}
tree=$cache/trixie
stamps=$tree/var/lib/fusestep
env_scripts=${checkout:?}/scripts/env
export FUSESTEP_CACHE=$cache
as_root=(unshare --mount)
if ((EUID != 0)); then as_root+=(--map-root-user --map-auto); fi

say() { echo "dev: $*" >&2; }
die() {
  say "$@"
  exit 1
}

host_release() { sed -n 's/^VERSION_CODENAME=//p' /etc/os-release; }

# Prints nothing if there is none.
debian_mirror() {
  if [[ -n ${FUSESTEP_DEBIAN_MIRROR:-} ]]; then
    echo "$FUSESTEP_DEBIAN_MIRROR"
  else
    # shellcheck disable=SC2016  # apt's own placeholder
    apt-get indextargets --no-release-info --format '$(REPO_URI)' \
      "Release: $(host_release)" 'Component: main' | sed -n '/^cdrom/d; /debian\/*$/{p;q}'
  fi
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
  [[ -n $mirror ]] || die "no Debian mirror in apt's sources; set FUSESTEP_DEBIAN_MIRROR to one"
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

# Prints why this machine cannot hold the tree, or nothing if it can.
obstacle() {
  if ! command -v apt-get >/dev/null || ! grep -qsx ID=debian /etc/os-release; then
    echo "this is not Debian"
  elif ! command -v perl >/dev/null; then
    echo "the package perl-base is missing"
  elif [[ ! -f /usr/share/keyrings/debian-archive-keyring.gpg ]]; then
    echo "the package debian-archive-keyring is missing"
  elif [[ -z $(debian_mirror) ]]; then
    echo "apt's sources have no Debian mirror; FUSESTEP_DEBIAN_MIRROR can name one"
  elif "${as_root[@]}" true 2>/dev/null; then
    return
  elif ((EUID == 0)); then
    echo "mount namespaces are not allowed here; a container needs the capability SYS_ADMIN"
  else
    echo "that needs root, or else user namespaces and the package uidmap"
  fi
}

require_suitable_machine() {
  local reason
  reason=$(obstacle)
  [[ -z $reason ]] || die "cannot set up the dependencies: $reason.

Install them yourself, and run this command again with their prefixes in CMAKE_PREFIX_PATH:

  a C++20 compiler, CMake 3.25 or later, Kokkos 4.5 to 5.x, Kokkos Kernels, MPI, HDF5, CLI11, zlib
  for the tests, also Catch2 3 and nlohmann's JSON library
  for the demo, the four files of Fashion-MNIST, in a folder that you name with --data

With Spack, for example:

  spack env activate --create fusestep
  spack add cmake kokkos+openmp kokkos-kernels openmpi hdf5 cli11 catch2 nlohmann-json
  spack install

See docs/installing.md."
}

bootstrap() {
  local mirror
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
  [[ -d $stamps ]] || require_suitable_machine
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
