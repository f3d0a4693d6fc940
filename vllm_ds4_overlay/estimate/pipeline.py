"""Cuts the layers into pipeline stages so that the tightest stage has the most room."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from vllm_ds4_overlay.base.errors import BadInputError

Room = Callable[[int, range], int]
"""The bytes left on the tightest GPU of a stage that holds these layers. More never leave more."""

# Some first stages: their rooms, tightest first, and their numbers of layers. Comparing all the
# rooms spreads the slack of the stages that are not the tightest.
_Stages = tuple[list[int], tuple[int, ...]]


@dataclass(frozen=True)
class Pipeline:
    layers: int
    stages: int
    last_holds: int = 1  # the fewest layers on the last stage: those that the draft reads
    starts: tuple[int, ...] | None = None  # where `best` may begin a stage; None is anywhere

    def __post_init__(self) -> None:
        if not 1 <= self.stages <= (most := self.layers - self.last_holds + 1):
            raise BadInputError(
                f"{self.layers} layers, the last {self.last_holds} together, make 1 to {most} "
                f"pipeline stages, not {self.stages}"
            )

    def ranges(self, counts: Sequence[int]) -> list[range]:
        """Checks a partition, given as the number of layers on each stage."""
        if len(counts) != self.stages or sum(counts) != self.layers or min(counts) < 1:
            raise BadInputError(
                f"a partition needs {self.stages} numbers above 0 that add up to {self.layers}"
            )
        if counts[-1] < self.last_holds:
            raise BadInputError(
                f"the last stage must hold the {self.last_holds} layers that DSpark reads"
            )
        return [range(*edges) for edges in pairwise(accumulate(counts, initial=0))]

    def best(self, room: Room) -> tuple[int, ...]:
        """The layers on each stage. Its least room is the largest possible."""
        best: dict[int, _Stages] = {0: ([], ())}  # by the layer at which they end
        cuts = range(1, self.layers - self.last_holds + 1)
        allowed = [cut for cut in cuts if self.starts is None or cut in self.starts]
        if len(allowed) < self.stages - 1:
            raise BadInputError(
                f"this model's layers share caches, and make at most {len(allowed) + 1} pipeline "
                f"stages, not {self.stages}"
            )
        for stage in range(self.stages):
            later = self.stages - 1 - stage
            ends = allowed[stage : len(allowed) - later + 1] if later else [self.layers]
            best = {end: _with_one_more(best, stage, end, room) for end in ends}
        return best[self.layers][1]


def _with_one_more(earlier: dict[int, _Stages], stage: int, end: int, room: Room) -> _Stages:
    """The best stages that finish with this one at `end`. It is tried from its shortest up."""
    best: _Stages = ([], ())
    for start in (start for start in reversed(earlier) if start < end):
        left, (rooms, counts) = room(stage, range(start, end)), earlier[start]
        if best[0] and left < best[0][0]:
            break
        best = max(best, (sorted([*rooms, left]), (*counts, end - start)))
    return best
