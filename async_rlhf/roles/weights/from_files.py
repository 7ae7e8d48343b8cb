"""The weights of a model that is only served or evaluated."""

from async_rlhf.roles.role import Role
from async_rlhf.roles.weights.base import Engines, EngineWeights


class FileWeights(EngineWeights):
    """Each engine loads the model's own files as it starts, and keeps those weights through sleep."""

    version = 0

    def held_by(self, team: Engines) -> int:
        return 0

    async def give(self, pool: Role, team: Engines) -> None:
        pass

    def forget(self, team: Engines) -> None:
        pass
