"""Groups of coupled channels as plain data, and what becomes of them in a cut."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Member:
    layer: str
    # [channel, position]: where each channel of the group lies in the layer. A flatten gives many positions.
    index: Tensor


@dataclass(frozen=True, eq=False)
class Mention(Member):
    """A member that is no layer. `layer` names a stored tensor, or the result of a node of an ONNX graph."""

    # The tensor's axis, the axis from which the node picks, or the entry of the shape that it reads or spells out.
    axis: int
    # How many positions there are, those of other groups included.
    size: int
    # For a node that reads or spells out a shape: the length of that shape.
    entries: int = 0
    # For a node that picks channels: the value from which it does, and the positions that it takes.
    source: str = ""
    taken: Tensor | None = None


@dataclass(frozen=True, eq=False)
class ChannelGroup:
    """Channels that can only go together. Members are in the order in which they run.

    A channel of the group may be several of a layer: all those of an attention head, say. A layer's channels may
    also belong to several groups, as they do before a split.
    """

    ROLES: ClassVar = ("producers", "followers", "consumers", "constants", "mentions")

    width: int
    # Layers whose filters make the channels. A residual stream has several.
    producers: tuple[Member, ...]
    # Layers that pass each channel on by itself: depthwise, BatchNorm, PReLU.
    followers: tuple[Member, ...]
    # Layers that mix the channels into others.
    consumers: tuple[Member, ...]
    # Other tensors with values for each channel: LayerNorm's, layer scales, positional embeddings.
    constants: tuple[Mention, ...] = ()
    # Nodes of an ONNX graph that count or pick the channels.
    mentions: tuple[Mention, ...] = ()

    @property
    def name(self) -> str:
        return self.producers[0].layer

    def step(self, multiple: int) -> int:
        """How many of the group's channels make about `multiple` of a layer's. For heads, that is mostly one."""
        return max(1, multiple // min(member.index.shape[1] for member in self.producers + self.consumers))


# The channels that stay in each group, in rising order.
Kept = Mapping[ChannelGroup, Tensor]
# A role, a layer and an axis. Followers count as producers, since both lose outputs.
Place = tuple[str, str, int]


def others(indices: Tensor, width: int) -> Tensor:
    left = torch.ones(width, dtype=torch.bool)
    left[indices.cpu()] = False
    return left.nonzero().flatten()


def _place(role: str, member: Member) -> Place:
    axis = member.axis if isinstance(member, Mention) else int(role == "consumers")
    return "producers" if role == "followers" else role, member.layer, axis


def losses(kept: Kept) -> dict[Place, tuple[Member, Tensor]]:
    """For each place that loses any, one of its members and the positions that go, in rising order."""
    members, positions = {}, defaultdict(list)
    for group, channels in kept.items():
        removed = others(channels, group.width)
        for role in group.ROLES if len(removed) else ():
            for member in getattr(group, role):
                members[_place(role, member)] = member
                positions[_place(role, member)].append(member.index[removed].flatten())
    return {place: (members[place], torch.cat(parts).unique()) for place, parts in positions.items()}


def renumbered(positions: Tensor, gone: Tensor) -> Tensor:
    """Where the positions are once those in `gone` have closed up."""
    return positions - torch.searchsorted(gone, positions.contiguous())


def mention_after(mention: Mention, gone: Tensor) -> Mention:
    taken = None if mention.taken is None else renumbered(mention.taken[~torch.isin(mention.taken, gone)], gone)
    return replace(mention, size=mention.size - len(gone), taken=taken)


def groups_after(groups: Sequence[ChannelGroup], kept: Kept) -> list[ChannelGroup]:
    """The same groups, in the same order, for the model that `cut(model, kept)` leaves. Nothing is run."""
    lost = losses(kept)

    def carried(role: str, member: Member, channels: Tensor) -> Member:
        _, gone = lost.get(_place(role, member), (member, channels[:0]))
        member = mention_after(member, gone) if isinstance(member, Mention) else member
        return replace(member, index=renumbered(member.index[channels], gone))

    after = []
    for group in groups:
        channels = kept.get(group, torch.arange(group.width)).cpu()
        roles = {role: tuple(carried(role, x, channels) for x in getattr(group, role)) for role in group.ROLES}
        after.append(ChannelGroup(len(channels), **roles))  # type: ignore[arg-type]
    return after
