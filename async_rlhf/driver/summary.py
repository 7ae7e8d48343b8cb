"""What the driver itself reports about a step: the metrics of its samples, and the samples that it logs. Blocking."""

from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from async_rlhf.config import Config
from async_rlhf.driver.batch import Scored, select

DEFAULT_SAMPLES = 8


def sample_metrics(
    config: Config, scored: Scored, counts: Mapping[str, int], results: Mapping[str, float]
) -> dict[str, float]:
    """`counts` are the failures and drops since the previous step, and `results` what the workers reported."""
    extents = [response.extent for _, _, response in scored.samples]
    ages = [scored.batch.step - 1 - extent.version for extent in extents]
    logs: defaultdict[str, list[float]] = defaultdict(list)
    for verdict in scored.verdicts:
        for name, value in verdict.logs.items():
            logs[name].append(value)
    metrics = {
        "reward": fmean(verdict.reward for verdict in scored.verdicts),
        "score": fmean(verdict.score for verdict in scored.verdicts),
        "response_length": fmean(extent.response_length for extent in extents),
        "total_length": fmean(extent.prompt_length + extent.response_length for extent in extents),
        "truncated": fmean(response.sample.truncated for _, _, response in scored.samples),
        "staleness": fmean(ages),
        "staleness_max": max(ages),
        "samples": len(extents),
        "response_tokens": sum(extent.actions for extent in extents),
        "reward_failures": 0,
        **counts,
        **results,
    }
    if config.algo.dynamic_filtering_enable:
        kept = len(scored.batch.members)
        metrics["dynamic_filtering_pass_rate"] = 100 * kept / (kept + counts.get("dropped/filtered", 0))
    # A reward's own log never replaces one of ours.
    return metrics | {
        f"extra/{name}" if name in metrics or name == "step" else name: fmean(values) for name, values in logs.items()
    }


def sample_records(config: Config, scored: Scored, streamed: bool) -> list[dict[str, Any]]:
    wanted = config.logger.samples_per_step
    if wanted is None:
        wanted = 0 if streamed else DEFAULT_SAMPLES  # live traffic is private
    total = len(scored.samples)
    count = total if wanted < 0 else min(wanted, total)
    places = [i * total // count for i in range(count)]
    trajectories = select([scored.samples[place][:2] for place in places]).trajectories()
    records = []
    for place, trajectory in zip(places, trajectories, strict=True):
        _, rollout, response = scored.samples[place]
        record = {
            "row": rollout.prompt.row,
            "prompt": response.sample.prompt,
            "response": response.sample.response,
            "label": response.sample.label,
            "reward": scored.verdicts[place].reward,
            "prompt_ids": trajectory.prompt_ids.tolist(),
            "response_ids": trajectory.response_ids.tolist(),
            "truncated": response.sample.truncated,
            "staleness": scored.batch.step - 1 - response.extent.version,
        }
        if not trajectory.action_mask.all():
            record["action_mask"] = trajectory.action_mask.astype(int).tolist()
        if rollout.prompt.id is not None:
            record["id"] = rollout.prompt.id
        records.append(record)
    return records
