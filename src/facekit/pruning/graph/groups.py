"""The groups of channels that can be cut, each proved by a trial."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from facekit.pruning.graph.coupling import Coupling
from facekit.pruning.graph.labels import axes_of, compact
from facekit.pruning.graph.layers import Layer
from facekit.pruning.graph.members import ChannelGroup, Member, Mention, groups_after
from facekit.pruning.graph.rewiring import spelled_entry, spelling_steps
from facekit.pruning.graph.surgery import cut, sharing_weights
from facekit.pruning.graph.tape import RUN_ERRORS, Tape, Value
from facekit.pruning.probe import Probe

# A role in a group, what makes its member from an index, and the unit at each of its positions.
_Place = tuple[str, Callable[[Tensor], Member], Tensor]


def find_groups(model: nn.Module, layers: list[Layer], probe: Probe) -> tuple[list[ChannelGroup], dict[str, str]]:
    """The groups that can be cut, from the input on, and for each layer left whole, the operator in the way."""
    coupling = Coupling(model, Tape(model, probe.example))
    groups = _groups(coupling)
    # Unequal amounts, or two groups that the model's code needs equally wide would pass together.
    trial = {x: torch.arange(1 + index % (x.width // 2), x.width) for index, x in enumerate(groups)}
    failed = _failing(model, trial, probe.example, coupling.tape)
    groups = [group for group in groups if group not in failed]
    cuttable = {member.layer for group in groups for member in group.producers}
    obstacles = _obstacles(coupling, [x.name for x in layers if x.name not in cuttable], {x.name for x in failed})
    return groups, obstacles


def _places(coupling: Coupling) -> Iterator[_Place]:
    def final(value: Value) -> tuple[int | None, Tensor]:
        units = compact(coupling.units[coupling.labels[value]])
        return next(iter(axes_of(units)), None), units.flatten()

    for (name, role), channels in coupling.layers.items():
        yield role, partial(Member, name), coupling.units[channels]
    for value in (value for value in coupling.labels if value.stored):
        axis, units = final(value)
        if axis:
            yield "constants", partial(Mention, value.stored, axis=axis, size=len(units)), units
    for pick in (pick for pick in coupling.picks if pick.source in coupling.labels):
        axis, units = final(pick.source)
        if axis == pick.axis:
            name, axis = pick.result.name, pick.axis + len(pick.source.shape)
            mention = partial(Mention, name, axis=axis, size=len(units), source=pick.source.name, taken=pick.positions)
            yield "mentions", mention, units
            # No member, but channels that go different ways are different groups, so no part is ever left empty.
            yield "", partial(Member, ""), units[pick.positions]
    picked = {pick.result for pick in coupling.picks}
    for step, shape, value in spelling_steps(coupling.tape):
        if value in coupling.labels and (step.kind == "Shape" or value not in picked):
            axis, units = final(value)
            if axis and (entry := spelled_entry(coupling.tape, step, axis)):
                name = step.outputs[0].name
                yield "mentions", partial(Mention, name, axis=entry, size=len(units), entries=shape.shape[0]), units


def _groups(coupling: Coupling) -> list[ChannelGroup]:
    """Units that lie in the same places, equally often in each, make a group."""
    places, count = list(_places(coupling)), len(coupling.units)
    marks = torch.randint(2**40, (len(places),), generator=torch.Generator().manual_seed(0))
    signatures = torch.zeros(count, dtype=torch.int64)
    for mark, (_, _, units) in zip(marks, places, strict=True):
        signatures.index_add_(0, units, mark.expand(len(units)))
    for labels, _ in coupling.ledger.held:
        signatures[coupling.units[labels]] = 0
    # Without this unit, a tensor would be empty.
    for units in (coupling.units[labels] for labels in coupling.labels.values()):
        if units.min() == units.max():
            signatures[units] = 0
    members: dict[int, dict[str, list[Member]]] = defaultdict(lambda: defaultdict(list))
    for role, member, units in places:
        for signature in signatures[units].unique().tolist():
            if role and signature:
                positions = (signatures[units] == signature).nonzero().flatten()
                index = positions[units[positions].argsort(stable=True)].reshape(len(units[positions].unique()), -1)
                members[signature][role].append(member(index))
    return [
        ChannelGroup(width, *(tuple(roles[role]) for role in ChannelGroup.ROLES))  # type: ignore[arg-type]
        for roles in members.values()
        if roles["producers"] and roles["consumers"] and (width := len(roles["producers"][0].index)) > 1
    ]


def _obstacles(coupling: Coupling, whole: list[str], failed: set[str]) -> dict[str, str]:
    units, ledger, tape = coupling.units, coupling.ledger, coupling.tape
    read = [step.inputs[0] for step in tape.steps if (step.layer, "consumers") in coupling.layers]
    # The channels of the others are the model's output.
    inner = {step.layer for step in tape.leading_to(read)}
    held, mixed = ([(set(units[x].flatten().tolist()), why) for x, why in kind] for kind in (ledger.held, ledger.mixed))
    # An operator that makes one unit of all its channels is the cause of whatever holds them later.
    causes = [cause for cause in mixed if len(cause[0]) == 1] + held + mixed
    obstacles, named = {}, set[int]()
    for name in whole:
        channels = coupling.layers.get((name, "producers"), units[:0])
        # A stream is named once.
        if name in inner and len(channels) > 1 and (made := set(units[channels].tolist()) - named):
            cause = next((operator for touched, operator in causes if not made.isdisjoint(touched)), "Reshape")
            obstacles[name] = "a width written into the model's code" if name in failed else cause
            named |= made
    return obstacles


def _failing(model: nn.Module, kept: dict[ChannelGroup, Tensor], example: Tensor, tape: Tape) -> list[ChannelGroup]:
    """A pass shows the widths that a model's code uses, but not whether they would follow a cut."""
    if not kept or _survives(model, kept, example, tape):
        return []
    if len(kept) == 1:
        return list(kept)
    items = list(kept.items())
    halves = items[: len(items) // 2], items[len(items) // 2 :]
    return [group for half in halves for group in _failing(model, dict(half), example, tape)]


def _survives(model: nn.Module, kept: dict[ChannelGroup, Tensor], example: Tensor, tape: Tape) -> bool:
    """Whether the cut model runs, and each unit that stays still reaches the places that it reached before."""
    trial = sharing_weights(model)
    try:
        cut(trial, kept)
        after = Tape(trial, example)
        if any(mention.source for group in kept for mention in group.mentions):
            # A pick now takes fixed positions, which is wrong if the batch was folded into their axis.
            Tape(trial, example[:1])
    except RUN_ERRORS:
        return False
    if [value.shape for value in after.results] != [value.shape for value in tape.results]:
        return False
    coupling = Coupling(trial, after)
    for group in (group for group in groups_after(list(kept), kept) if group.width > 1):
        channels = [
            coupling.layers[member.layer, role][member.index]
            for role in ("producers", "consumers")
            for member in getattr(group, role)
        ]
        units = coupling.units[torch.cat(channels, 1)]
        if (units != units[:, :1]).any() or len(units.unique()) != group.width:
            return False
    return True
