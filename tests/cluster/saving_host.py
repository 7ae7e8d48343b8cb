"""A worker that only sleeps, and so starts without torch, but writes checkpoints."""

from testkit.simulated import SleepingHost


class SavingHost(SleepingHost):
    async def start_saving(self, role, folder):
        folder.mkdir()
        (folder / "state").write_text(role)

    finish_saving = resume = SleepingHost.idle
