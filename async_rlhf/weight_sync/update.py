"""What a weight update holds. The driver, the sender, the receivers and their checksums all read it from here."""

from typing import Literal, NamedTuple, get_args

# From the least to the most. "trained" is all but a frozen vision tower, which the engine keeps from an earlier update.
Contents = Literal["trained", "everything"]


class WeightUpdate(NamedTuple):
    """New weights on their way to an engine, from the actor or from a version on disk."""

    version: int
    holds: Contents = "everything"

    @property
    def part(self) -> Literal["text", "all"]:
        """The model's tensors that it replaces."""
        return "text" if self.holds == "trained" else "all"

    def covering(self, *needs: Contents) -> "WeightUpdate":
        """The same version, with enough in it for engines that have these needs."""
        return self._replace(holds=max((self.holds, *needs), key=get_args(Contents).index))
