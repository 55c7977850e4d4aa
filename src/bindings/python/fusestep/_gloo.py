# SPDX-License-Identifier: Apache-2.0
"""Joins the ranks of a process group by gloo, on addresses at which they can reach each other."""

import ipaddress
import os
import socket
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ._native import Error


def _address_towards(host: str) -> str | None:
    """This machine's address on its way to `host`, unless that is a loopback one or none."""
    try:
        family, kind, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)  # this only looks the route up, and sends nothing
            address: str = probe.getsockname()[0]
    except OSError:
        return None
    return None if ipaddress.ip_address(address).is_loopback else address


def own_address(store: Any, ranks: int) -> str | None:
    """The address on which this rank is to listen, or None if all are on one machine. Collective.

    Left to itself, gloo looks up the machine's name, and takes loopback if that fails. Many systems
    also give their own name a loopback address.
    """
    host = socket.gethostname()
    address = _address_towards(os.environ.get("MASTER_ADDR", host)) or _address_towards(host)
    if store.compare_set("first host", "", host).decode() != host:
        store.set("several hosts", "")
    if address is not None:
        store.set("an address", address)
    if store.add("ranks", 1) == ranks:
        store.set("all ranks", "")
    store.wait(["all ranks"])
    if not store.check(["several hosts"]):
        return None
    if address is None and store.check(["an address"]):
        address = _address_towards(store.get("an address").decode())
    if address is None:
        raise Error(
            f"the ranks are on several machines, but {host} has only a loopback address; set "
            "GLOO_SOCKET_IFNAME to the network interface that joins them"
        )
    return address


def connect(store: Any, rank: int, ranks: int, timeout: timedelta) -> Any:
    """Returns a new gloo backend. Collective."""
    gloo: Any = dist.ProcessGroupGloo
    if "GLOO_SOCKET_IFNAME" in os.environ:
        return gloo(store, rank, ranks, timeout)
    options = gloo._Options()
    address = own_address(store, ranks)
    options._devices = [
        gloo.create_device(hostname=address) if address else gloo.create_default_device()
    ]
    options._timeout = timeout
    return gloo(store, rank, ranks, options)
