"""What follows from several keys together: the nodes, the ranks and the draft."""

import re
from dataclasses import dataclass

from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.base.values import is_loopback, read_address
from vllm_ds4_overlay.launch.entries import Entry, Layer
from vllm_ds4_overlay.launch.flags import SPECULATIVE, Options
from vllm_ds4_overlay.launch.keys import MODES, Settings
from vllm_ds4_overlay.launch.profile import Profile

_TOKENS = "num_speculative_tokens"
_NEEDS_TOKENS = f"needs {_TOKENS}, a whole number from 1 up"
_USUAL_TOKENS: dict[Draft | None, int] = {Draft.MTP: 1, Draft.DSPARK: Draft.DSPARK.usual_tokens}


@dataclass(frozen=True)
class Cluster:
    tp: int
    world_size: int
    addresses: tuple[str | None, ...]  # one for each node, the head's first
    settings: tuple[Settings, ...]  # likewise

    @property
    def nodes(self) -> int:
        return len(self.addresses)

    @property
    def gpus_per_node(self) -> int:
        return self.world_size // self.nodes


@dataclass(frozen=True)
class Drafting:
    kind: Draft | None  # None: whichever the checkpoint holds
    tokens: int
    asked_by: Entry | None


def read_cluster(profile: Profile) -> Cluster:
    named = [(node, entry) for (node, _), entry in profile.entries.items() if node is not None]
    nodes = profile.value("nnodes") or max((node for node, _ in named), default=0) + 1
    settings = tuple(map(profile.settings, range(nodes)))
    head, count = settings[0], profile.entry("nnodes")
    for node, entry in named:
        if node >= nodes and count and count.layer <= entry.layer:
            raise entry.error(f"is for node {node}, but {count} makes them 0 to {nodes - 1}")
    if nodes == 1 and not count and head.master_addr and not is_loopback(head.master_addr):
        fault = "this is where several nodes meet, but the launch has one; set NNODES and TP"
        raise profile.error(fault, "master_addr")
    if head.node_rank >= nodes:
        raise profile.error(f"nodes are numbered 0 to {nodes - 1}", "node_rank", "nnodes")
    if head.headless is not None and head.headless != (head.node_rank > 0):
        raise profile.error("every node but 0 is headless; drop HEADLESS", "headless", "node_rank")
    if head.dcp > 1:
        raise profile.error("vLLM cannot split V4's sliding-window cache; set DCP=1", "dcp")
    tp = head.tp or max(1, len(head.gpus or "1") * nodes // (head.pp * head.dp))
    cluster = Cluster(
        tp, tp * head.pp * head.dp, _addresses(profile, nodes, head.node_rank), settings
    )
    if cluster.world_size % nodes:
        fault = f"{cluster.world_size} ranks do not divide over {nodes} nodes"
        raise profile.error(fault, "tp", "pp", "dp", "nnodes")
    for node in range(nodes):
        _check_gpus(profile, cluster, node)
    return cluster


def _addresses(profile: Profile, nodes: int, here: int) -> tuple[str | None, ...]:
    addresses = [_address(profile, node, here) for node in range(nodes)]
    if nodes == 1:
        return tuple(addresses)
    if (head := addresses[0]) is None:
        raise profile.error("several nodes need NODE0_ADDRESS, the head's address", "nnodes")
    # Only this host can reach a head on loopback.
    return tuple(address or (head if is_loopback(head) else None) for address in addresses)


def _address(profile: Profile, node: int, here: int) -> str | None:
    # A plain VLLM_HOST_IP is from a file that is written for one node: the one that it starts.
    slots = [(None, "address")] * (node == here)
    slots += [(None, "master_addr")] * (node == 0)
    said = [entry for slot in [(node, "address"), *slots] if (entry := profile.entries.get(slot))]
    if not said:
        return None
    last = max(said, key=lambda entry: entry.layer)
    address = read_address(last.value.strip())
    for entry in said:
        if entry.layer == last.layer and read_address(entry.value.strip()) != address:
            raise entry.error(f"contradicts {last}: both are the address of node {node}")
    return address


def _check_gpus(profile: Profile, cluster: Cluster, node: int) -> None:
    gpus, listed = cluster.settings[node].gpus, profile.entry("gpus", node)
    if gpus is None or listed is None or len(gpus) == cluster.gpus_per_node:
        return
    sizes = ("tp", "pp", "dp", "nnodes")
    resized = any((e := profile.entry(name)) and e.layer > listed.layer for name in sizes)
    if len(gpus) < cluster.gpus_per_node or not resized:
        fault = f"{len(gpus)} GPUs are listed for {cluster.gpus_per_node} ranks on a node"
        raise profile.error(f"{fault}; make them equal", "gpus", *sizes, node=node)


def with_flags(drafting: Drafting, flags: Options) -> Drafting:
    """Applies --speculative-config, whose draft is checked and planned for like the profile's.

    Another method, such as n-grams, takes the place of the profile's draft.
    """
    if not (said := flags.get(SPECULATIVE)):
        return drafting
    asked_by = Entry(SPECULATIVE, "", "vLLM's flags", Layer.FLAGS)
    if isinstance(said, dict) and said.get("method") == "ngram" and not said.get(_TOKENS):
        raise asked_by.error(_NEEDS_TOKENS)
    if not isinstance(said, dict) or said.get("method") not in (None, "deepseek_mtp", *Draft):
        return Drafting(None, 0, None)
    if said.get("model") and not (said.get("method") or drafting.tokens):
        return Drafting(None, 0, None)  # vLLM tells the method by that model
    kind = Draft(said["method"].removeprefix("deepseek_")) if said.get("method") else drafting.kind
    usual = drafting.tokens if drafting.kind in (kind, None) else 0
    tokens = str(said.get(_TOKENS, usual or _USUAL_TOKENS.get(kind)))
    if not re.fullmatch(r"[1-9][0-9]{0,8}", tokens):
        raise asked_by.error(_NEEDS_TOKENS)
    if not said.get("method") and not drafting.tokens:
        return Drafting(None, int(tokens), asked_by)
    return Drafting(kind, int(tokens), asked_by if said.get("method") else drafting.asked_by)


def read_drafting(profile: Profile, settings: Settings) -> Drafting:
    mode = profile.entry("mode")
    kinds = {"mtp_tokens": Draft.MTP, "dspark_tokens": Draft.DSPARK, "draft_tokens": None}
    counts = {name: entry for name in kinds if (entry := profile.entry(name))}
    if settings.mode is None:
        named = {kinds[name] for name in counts} - {None}
        if len(named) > 1:
            raise profile.error("set MODE to choose one of the two drafts", *counts)
        kind, tokens = next(iter(named), None), 0
    else:
        kind, tokens = MODES[settings.mode]
    # A profile may hold both drafts' counts, so that MODE alone switches between them.
    said = [(e, getattr(settings, n)) for n, e in counts.items() if kinds[n] in (kind, None)]
    for name, entry in counts.items():
        if mode and kinds[name] not in (kind, None) and entry.layer > mode.layer:
            raise entry.error(f"is for the other draft than {mode}; change MODE too")
    if mode and (kind is Draft.MTP or not tokens):
        said.append((mode, tokens))
    if not said:
        return Drafting(kind, tokens, mode)
    last, tokens = max(said, key=lambda pair: pair[0].layer)
    for entry, count in said:
        if entry.layer == last.layer and count != tokens:
            raise last.error(f"asks for {tokens} draft tokens, but {entry} for {count}; keep one")
    return Drafting(kind, tokens, mode or last)
