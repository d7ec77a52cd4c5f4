"""Gives each scan its items while a template renders, and passes over those that are idle. `scans.py` has the terms.

To give the body an item is always right, so that is what happens in any doubt. Nothing outlives one rendering.

A survey is the result of running a scan's outline over a list. It is made once the scan has taken about twice as many
steps as the list has items, so it never costs much more than has been spent already. It holds for as long as the list
and the inputs are the same. The list has to be plain data. Only a call such as `append` can change that, and the
sandbox reports each such call.

For example, a template looks up each result's call among 2,000 messages. The first lookups visit them all. Then the
survey is made, and each later lookup goes straight to the one message that has the call's id.
"""

import marshal
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import jinja2
from jinja2.runtime import Context, Undefined
from jinja2.utils import Namespace, missing

from .scans import OuterValue, Scan

SKIPPER = "0skipper"  # the variable that holds a rendering's `Skipper`

_FEW = 8  # items: to run a body on so few costs less than to find out whether they are idle
_SHORT = 60  # items: a list of no more is scanned again for less than a survey costs
_SCALARS = (bool, int, str, type(None), Undefined)

_Variables = dict[str, Any]


@dataclass(slots=True)
class _Survey:
    """Positions in one list, in ascending order."""

    active: dict[str | None, list[int]]  # of the items that are not idle, by key. Under None, whatever the key is.
    counted: list[int]  # once for each time that the item there adds to the counter

    def active_among(self, positions: range, key: str | None) -> list[int]:
        """The indices in `positions` of some active items, which include the first and the last."""
        indices = []
        for active in (self.active.get(None, []), self.active.get(key, [])):
            found = _between(active, positions)
            if found:
                indices += [positions.index(active[found[0]]), positions.index(active[found[-1]])]
        return indices


@dataclass(slots=True)
class _ScannedList:
    """The list that a scan last ran over, and what has been learned of it, by the values of the scan's inputs."""

    items: list[Any]
    steps: Counter[object] = field(default_factory=Counter)
    surveys: dict[object, _Survey | None] = field(default_factory=dict)


@jinja2.pass_context
def walk(context: Context, parts: tuple[Any, ...], number: int, *values: Any) -> Iterable[tuple[int, Any]]:
    """The filter `scans.WALK`. `parts` are what the loop runs over, and the three numbers of its slice, if any."""
    skipper: Skipper = context.parent[SKIPPER]
    scan = skipper.scans[number]
    whole = parts[0]
    items = whole
    if len(parts) > 1:
        items = whole[slice(*parts[1:])]
    if scan.is_reversed:
        if type(items) is not list:
            return enumerate(context.environment.filters["reverse"](items))
        items.reverse()
    if type(items) not in (list, range) or len(items) <= _FEW:
        return enumerate(items)
    if len(whole) <= _SHORT and not scan.latch:
        return enumerate(items)

    variables = dict(zip(scan.names, values, strict=True))
    if scan.indexed:
        return skipper.steps(scan, variables, items, variables[scan.indexed], items)
    positions = range(len(whole))
    if len(parts) > 1:
        positions = positions[slice(*parts[1:])]
    if scan.is_reversed:
        positions = positions[::-1]
    return skipper.steps(scan, variables, items, whole, positions)


class Skipper:
    """What one rendering has learned about its scans."""

    def __init__(self, environment: jinja2.Environment, scans: list[Scan]) -> None:
        self.scans = scans
        self._environment = environment
        self._lists: dict[Scan, _ScannedList] = {}

    def forget(self) -> None:
        """To be called when the template may have changed a list or a dict."""
        self._lists.clear()

    def steps(
        self, scan: Scan, variables: _Variables, items: Sequence[Any], whole: Any, positions: Any
    ) -> Iterator[tuple[int, Any]]:
        """The items that may matter, with their indices. They stand at `positions` in the list `whole`."""
        scanned = None
        if scan.outline and _is_stretch_of(whole, positions):
            scanned = self._lists.get(scan)
            if not scanned or scanned.items is not whole:
                scanned = _ScannedList(whole)
                self._lists[scan] = scanned
        index = 0
        run = 1  # how many items to give before the next try to skip. It grows while there is little to gain.
        while True:
            start = index
            if scanned and self._lists.get(scan) is scanned:
                index = self._next_index(scan, variables, scanned, positions, index, run)
            run *= 2
            if index - start > _FEW:
                run = 1
            for _ in range(run):
                if index >= len(items) or _is_shut(scan, variables):
                    return
                yield index, items[index]
                index += 1

    def _next_index(
        self, scan: Scan, variables: _Variables, scanned: _ScannedList, positions: range, index: int, steps: int
    ) -> int:
        """The first index from `index` on that has to be visited. The counter is brought up to there."""
        if not _has_plain_values(scan, variables):
            return index
        survey = self._survey(scan, variables, scanned, steps)
        if not survey:
            return index
        indices = _within_bound(scan, variables, range(index, len(positions)))
        ahead = positions[indices.start : indices.stop]
        active = survey.active_among(ahead, scan.key and _read(scan.key, variables))
        skipped = min(active, default=len(ahead))
        if scan.overwritten:
            skipped = max(active, default=len(ahead))
        if scan.counter:
            count = _read(scan.counter, variables) + len(_between(survey.counted, ahead[:skipped]))
            variables[scan.counter.name][scan.counter.member] = count
        if not active:
            return len(positions)
        return indices[skipped]

    def _survey(self, scan: Scan, variables: _Variables, scanned: _ScannedList, steps: int) -> _Survey | None:
        """The survey for the inputs' present values, if `steps` more make it worth its cost."""
        inputs = [_read(value, variables) for value in scan.inputs]
        state = (*inputs, *map(type, inputs))  # since 1 == True
        if state not in scanned.surveys:
            scanned.steps[state] += steps
            if scanned.steps[state] <= 2 * len(scanned.items):
                return None
            scanned.surveys[state] = _surveyed(self._environment, scan, scanned.items, inputs)
        return scanned.surveys[state]


def _surveyed(environment: jinja2.Environment, scan: Scan, items: list[Any], inputs: list[Any]) -> _Survey | None:
    """Runs a scan's outline. If that raises anything, the scan is left to meet the error itself, or not to."""
    reports: list[tuple[Any, ...]] = []
    survey = _Survey({}, [])
    variables: _Variables = {f"{number}input": value for number, value in enumerate(inputs)}
    variables |= {"0items": enumerate(items), "0report": reports.append, "0count": survey.counted.append}
    if scan.indexed:
        variables |= {"0items": enumerate(range(len(items))), scan.indexed: items}
    try:
        marshal.dumps(items)  # the quickest test for plain data: it refuses a namespace, an iterator and the like
        _compiled_outline(environment, scan).render(variables)
    except Exception:
        return None
    for report in reports:
        match report:
            case (position,):
                survey.active.setdefault(None, []).append(position)
            case (position, str(key)):  # only a string is looked up, and no other plain data equals one
                survey.active.setdefault(key, []).append(position)
    return survey


@lru_cache(maxsize=256)
def _compiled_outline(environment: jinja2.Environment, scan: Scan) -> jinja2.Template:
    assert scan.outline
    scan.outline.set_lineno(1).set_environment(environment)
    return environment.from_string(scan.outline)


# Outer values


def _read(value: OuterValue, variables: _Variables) -> Any:
    """What the template would read there now, or `missing` if that is no scalar or cannot be told simply."""
    found = variables[value.name]
    if value.member:
        if type(found) is dict:
            found = found.get(value.member, missing)
        elif type(found) is Namespace and not value.by_get:
            found = getattr(found, value.member, missing)
        else:
            return missing
    if type(found) in _SCALARS:
        return found
    return missing


def _is_shut(scan: Scan, variables: _Variables) -> bool:
    if not scan.latch:
        return False
    value = _read(scan.latch, variables)
    return value is not missing and bool(value) is scan.is_shut_by


def _has_plain_values(scan: Scan, variables: _Variables) -> bool:
    """Whether each outer value has the type that its idiom needs, and none that is tested is set by a skipped item."""
    for value, kind in ((scan.key, str), (scan.bound, int), (scan.counter, int)):
        if value and type(_read(value, variables)) is not kind:
            return False
    for written in filter(None, (scan.counter, *scan.overwritten)):
        namespace = variables[written.name]
        if type(namespace) is not Namespace:
            return False
        for tested in filter(None, (scan.key, scan.bound, *scan.inputs)):
            if variables[tested.name] is namespace and tested.member == written.member:
                return False
    return all(_read(value, variables) is not missing for value in scan.inputs)


# Positions


def _is_stretch_of(whole: Any, positions: Any) -> bool:
    """Whether `positions` are those of neighbouring items in a list, in either direction."""
    if type(whole) is not list or type(positions) is not range or abs(positions.step) != 1:
        return False
    return 0 <= positions[0] < len(whole) and 0 <= positions[-1] < len(whole)


def _within_bound(scan: Scan, variables: _Variables, indices: range) -> range:
    if not scan.bound:
        return indices
    limit = _read(scan.bound, variables)
    if scan.comparison in ("lteq", "gt"):
        limit += 1
    if scan.comparison in ("lt", "lteq"):
        return range(indices.start, max(min(indices.stop, limit), 0))
    return range(max(indices.start, limit), indices.stop)


def _between(ascending: list[int], positions: range) -> range:
    """The indices in `ascending` of the numbers that are in `positions`."""
    if not positions:
        return range(0)
    low, high = sorted((positions[0], positions[-1]))
    return range(bisect_left(ascending, low), bisect_right(ascending, high))
