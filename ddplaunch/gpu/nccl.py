"""NCCL's variables. NCCL ignores a name or value that it does not know, without a word; so they are checked here."""

import difflib
import functools
import re
import socket
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

P2P_LEVELS = ("LOC", "NVL", "NVB", "C2C", "PIX", "PXB", "P2C", "PXN", "PHB", "SYS")
DEBUG_LEVELS = ("VERSION", "WARN", "INFO", "TRACE")
_TRUTHS = {**dict.fromkeys(("1", "true", "yes", "on"), "1"), **dict.fromkeys(("0", "false", "no", "off"), "0")}

Rule = Callable[[str], str]
Changes = dict[str, str | None]


def _switch(value: str) -> str:
    if value.lower() not in _TRUTHS:
        raise ValueError("it takes 0 or 1")
    return _TRUTHS[value.lower()]


def _number(low: int, high: int) -> Rule:
    def rule(value: str) -> str:
        number = _TRUTHS.get(value.lower(), value) if high <= 2 else value
        if not re.fullmatch(r"-?\d{1,9}", number) or not low <= int(number) <= high:
            raise ValueError(f"it takes a whole number from {low} to {high}")
        return str(int(number))

    return rule


def _word(*words: str, or_numbers: bool = False) -> Rule:
    def rule(value: str) -> str:
        if or_numbers and value.isdigit():
            return value
        for word in words:
            if word.lower() == value.lower():
                return word
        raise ValueError(f"it takes one of {', '.join(words)}")

    return rule


def _words(*words: str) -> Rule:
    def rule(value: str) -> str:
        if ":" in value or ";" in value:  # the form with a list for each collective
            return value
        chosen = ",".join(_word(*words)(word.strip()) for word in value.lstrip("^").split(","))
        return f"^{chosen}" if value.startswith("^") else chosen

    return rule


_RULES: dict[str, Rule] = {
    **dict.fromkeys(("P2P_DISABLE", "SHM_DISABLE", "IB_DISABLE", "RAS_ENABLE"), _switch),
    **dict.fromkeys(("CROSS_NIC", "NVLS_ENABLE"), _number(0, 2)),
    "CUMEM_ENABLE": _number(-2, 1),
    "CUMEM_HOST_ENABLE": _number(-1, 1),
    "P2P_LEVEL": _word(*P2P_LEVELS, or_numbers=True),
    "NET_GDR_LEVEL": _word(*P2P_LEVELS, or_numbers=True),
    "DEBUG": _word(*DEBUG_LEVELS, "ABORT"),
    "SOCKET_FAMILY": _word("AF_INET", "AF_INET6"),
    "IB_TIMEOUT": _number(0, 31),
    "IB_RETRY_CNT": _number(0, 7),
    "IB_GID_INDEX": _number(-1, 255),
    "PROTO": _words("LL", "LL128", "Simple"),
    "ALGO": _words("Ring", "Tree", "CollnetChain", "CollnetDirect", "NVLS", "NVLSTree", "PAT"),
}
_ANY_CASE = {"DEBUG", "PROTO", "ALGO"}
_FATAL_IF_BAD = {"PROTO", "ALGO"}
_OF_PLUGINS = ("SHARP_", "OFI_", "UCX_", "IBEXT_", "FASTRAK_", "GPUDIRECTTCPX_")


@functools.cache
def _known_names() -> frozenset[str]:
    lines = Path(__file__).with_name("nccl_names.txt").read_text().splitlines()[1:]
    return frozenset([*_RULES, *(name for line in lines for name in line.split())])


def _nearest(name: str) -> str | None:
    """A known name that `name` is probably a slip for; the well-known ones first."""
    if name.startswith(_OF_PLUGINS):
        return None
    reordered = [known for known in _RULES if sorted(known.split("_")) == sorted(name.split("_"))]
    close = difflib.get_close_matches(name, _RULES, 1, 0.8) or difflib.get_close_matches(name, _known_names(), 1, 0.9)
    return next(iter(reordered or close), None)


def parse_setting(text: str) -> tuple[str, str]:
    """Parse and check `KEY=VALUE`, with or without the NCCL_ prefix, in any case."""
    key, equals, value = (part.strip() for part in text.partition("="))
    key = key.upper().replace("-", "_")
    if not (equals and value and re.fullmatch(r"\w{1,80}", key, re.ASCII)):
        raise ValueError(f"{text[:60]!r} is not KEY=VALUE, like P2P_LEVEL=NVL")
    if key.startswith("TORCH_"):
        return key, value
    name = key.removeprefix("NCCL_")
    if name not in _known_names() and (nearest := _nearest(name)):
        raise ValueError(f"NCCL has no NCCL_{name}; did you mean NCCL_{nearest}? If you do mean it, export it instead")
    try:
        return f"NCCL_{name}", _RULES.get(name, str)(value)
    except ValueError as problem:
        raise ValueError(f"NCCL_{name} cannot be {value[:40]!r}: {problem}") from None


def unknown_names(changes: Changes) -> list[str]:
    names = [key for key in changes if key.startswith("NCCL_") and key[5:] not in _known_names()]
    return [f"{name} is not a variable that NCCL 2.30 reads; it is passed on, in case a plugin does" for name in names]


def inherited_warnings(environment: Mapping[str, str], changes: Changes) -> list[str]:
    warnings = []
    for key, value in environment.items():
        name = key.removeprefix("NCCL_")
        if name == key or key in changes or not value:
            continue
        if name not in _known_names() and (nearest := _nearest(name)):
            warnings.append(f"NCCL will ignore {key}; did you mean NCCL_{nearest}?")
        try:
            normal = _RULES.get(name, str)(value.strip())
        except ValueError as problem:
            warnings.append(f"NCCL will {'fail on' if name in _FATAL_IF_BAD else 'ignore'} {key}={value}: {problem}")
            continue
        if normal not in (value, "0") and name in _RULES and name not in _ANY_CASE and not value.strip().isdigit():
            warnings.append(f"NCCL will ignore {key}={value}; write {key}={normal}")
    return warnings


def interface_variables(text: str, interfaces: Sequence[str] | None = None) -> Changes:
    """NCCL takes prefixes, `^` to exclude and `=` for exact names. gloo takes exact names only."""
    interfaces = [name for _, name in socket.if_nameindex()] if interfaces is None else interfaces
    found = re.fullmatch(r"(\^?)(=?)(.*)", ",".join(text.replace(",", " ").split()).replace("^,", "^"))
    assert found
    excludes, exact, names = bool(found[1]), bool(found[2]), [name for name in found[3].split(",") if name]

    def matches(interface: str, name: str) -> bool:
        return interface == name if exact else interface.startswith(name)

    if excludes:
        kept = [interface for interface in interfaces if not any(matches(interface, name) for name in names)]
        kept.sort(key=lambda interface: interface.startswith(("lo", "docker")))
    else:
        kept = [interface for name in names for interface in interfaces if matches(interface, name)]
    if not kept or not names:
        raise ValueError(f"{text[:40]!r} matches none of this host's interfaces: {', '.join(interfaces)}")
    # One name only: gloo opens a device for each, and their number must be the same on every node.
    return {"NCCL_SOCKET_IFNAME": found[0], "GLOO_SOCKET_IFNAME": _first_with_address(kept)}


def _first_with_address(interfaces: list[str]) -> str:
    import psutil

    addresses = psutil.net_if_addrs()
    usable = (
        name
        for family in (socket.AF_INET, socket.AF_INET6)
        for name in interfaces
        if any(address.family == family for address in addresses.get(name, []))
    )
    return next(usable, interfaces[0])


def combine(settings: Sequence[tuple[str, str | None]]) -> Changes:
    """All the flags' settings as changes to the environment, which they override."""
    changes: Changes = {}
    for key, value in settings:
        if changes.get(key, value) != value:
            raise ValueError(f"{key} is given twice, as {changes[key] or 'unset'} and as {value or 'unset'}")
        changes[key] = value
    if changes.get("NCCL_P2P_LEVEL"):
        if changes.get("NCCL_P2P_DISABLE") == "1":
            raise ValueError("P2P cannot be both off and at a level; give one of the two")
        changes.setdefault("NCCL_P2P_DISABLE", "0")  # a 1, inherited or from nccl.conf, would beat the level
    return changes
