"""A new kind of run is chosen by its option, and the run refuses what would train it wrongly."""

from dataclasses import replace

import pytest

from async_rlhf import OptionsError, kinds, train
from async_rlhf.options.kind import Kind
from async_rlhf.options.tree import KINDS
from async_rlhf.sources.rollouts import RolloutSource
from testkit import runs


class Lagging(Kind):
    switch = "train.no_streaming"  # any option will do


class OldSamples(RolloutSource):
    def select(self, batch):
        for group in batch.groups.values():
            group.stats = [each._replace(version=0) for each in group.stats]
        return super().select(batch)


@pytest.fixture(autouse=True)
def lagging(monkeypatch):
    for module in ("options.tree", "config.checks"):
        monkeypatch.setattr(f"async_rlhf.{module}.KINDS", (*KINDS, Lagging))
    parts = replace(kinds.ROLLOUTS, source=lambda run, _, policy: OldSamples(run.config, run.inputs, policy, None))
    monkeypatch.setitem(kinds._KINDS, Lagging, parts)


def test_a_kind_is_chosen_by_its_switch_and_two_at_once_are_refused(configure):
    assert type(configure().kind) is Kind
    assert type(configure({Lagging.switch: True}).kind) is Lagging
    with pytest.raises(OptionsError, match=r"--live\.enable and --train\.no_streaming ask for different kinds"):
        configure({Lagging.switch: True, "live.enable": True})


async def test_old_samples_are_trained_only_under_a_loss_that_corrects_for_them(configure, monkeypatch):
    inputs = {"prompts": runs.prompts(8), "reward": runs.letters}
    with pytest.raises(RuntimeError, match="Step 2 has a sample from the weights after step 0"):
        await train(configure({Lagging.switch: True}), **inputs)
    monkeypatch.setattr(Lagging, "off_policy", True)
    assert (await train(configure({Lagging.switch: True}, "other"), **inputs)).steps == 2
