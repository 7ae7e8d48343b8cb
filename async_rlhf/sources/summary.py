"""What the driver itself reports about a step: the metrics of its samples, and the samples that it logs. Blocking."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from async_rlhf.batch import Response, SampleRef, Scored, select
from async_rlhf.config import Config
from async_rlhf.inputs.prompts import PromptInputs
from async_rlhf.text.decoding import decode, decode_after, readable_ids
from async_rlhf.tracking.replies import reply_metrics
from async_rlhf.types import Reward, TokenSequence
from async_rlhf.worker.messages import TrajectoryStats


def sample_metrics(
    config: Config, inputs: PromptInputs, scored: Scored, counts: Mapping[str, int], results: Mapping[str, float]
) -> dict[str, float]:
    """`counts` are the failures and drops since the previous step, and `results` what the workers reported."""
    stats = [sample.response.stats for sample in scored.samples]
    ages = [_staleness(each, scored.batch.step - 1) for each in stats if each.actions] or [0]
    pairs = [(sample.response, reward) for sample, reward in zip(scored.samples, scored.rewards, strict=True)]
    ours = {
        **reply_metrics([response.sample for response, _ in pairs]),
        "staleness": fmean(ages),
        "staleness_max": max(ages),
        "reward_failures": 0,
        **counts,
        **results,
    }
    if config.algo.dynamic_filtering_enable:
        kept = len(scored.batch.members)
        ours["dynamic_filtering_pass_rate"] = 100 * kept / (kept + counts.get("dropped/filtered", 0))
    agents = {name for name, environment in inputs.environments.items() if environment.multi_turn}
    played = [sample.response for sample in scored.samples if sample.group.prompt.environment in agents]
    metrics = _reward_metrics(pairs, ours | _agent_metrics(played))

    by_environment = defaultdict(list)
    for sample, pair in zip(scored.samples, pairs, strict=True):
        by_environment[sample.group.prompt.environment].append(pair)
    for name in sorted(filter(None, by_environment)):
        own = by_environment[name]
        others = _agent_metrics([response for response, _ in own if name in agents])
        metrics |= {f"env/{name}/{key}": value for key, value in _reward_metrics(own, others).items()}
    return metrics


def _staleness(stats: TrajectoryStats, version: int) -> int:
    return 0 if stats.version is None else version - stats.version


def _agent_metrics(episodes: Sequence[Response]) -> dict[str, float]:
    metrics = {"sequences_per_episode": fmean(each.stats.sequences for each in episodes)} if episodes else {}
    if greedy := sum(each.greedy_turns for each in episodes):
        metrics["greedy_turns"] = greedy
    return metrics


def _reward_metrics(pairs: Sequence[tuple[Response, Reward]], others: Mapping[str, float]) -> dict[str, float]:
    stats = [response.stats for response, _ in pairs]
    logs: defaultdict[str, list[float]] = defaultdict(list)
    for _, reward in pairs:
        for name, value in reward.logs.items():
            logs[name].append(value)
    metrics = {
        "reward": fmean(reward.reward for _, reward in pairs),
        "score": fmean(reward.score for _, reward in pairs),
        "response_length": fmean(stats.response_length for stats in stats),
        "total_length": fmean(stats.prompt_length + stats.response_length for stats in stats),
        "truncated": fmean(response.sample.truncated for response, _ in pairs),
        "samples": len(stats),
        "response_tokens": sum(stats.actions for stats in stats),
        **others,
    }
    # A reward's own log never replaces one of ours.
    return metrics | {
        f"extra/{name}" if name in metrics or name == "step" else name: fmean(values) for name, values in logs.items()
    }


def throughput(metrics: Mapping[str, float], devices: int) -> dict[str, float]:
    seconds = metrics["timing/step_total"] - metrics.get("timing/eval", 0.0)
    return {"tokens_per_second_per_device": metrics["samples"] * metrics["total_length"] / seconds / devices}


def samples_per_step(config: Config, streamed: bool) -> int:
    """How many samples are saved, or -1 for all. With 0, no text is written to disk."""
    wanted = config.logger.samples_per_step
    if wanted is None:
        return 0 if streamed else config.kind.logged_samples
    return wanted


def sample_records(config: Config, inputs: PromptInputs, scored: Scored) -> list[dict[str, Any]]:
    wanted, total = samples_per_step(config, streamed=inputs.feed.size is None), len(scored.samples)
    count = total if wanted < 0 else min(wanted, total)
    places = [i * total // count for i in range(count)]
    samples, rewards = [scored.samples[place] for place in places], [scored.rewards[place].reward for place in places]
    records = records_of(samples, rewards, scored.batch.step - 1, inputs.prompter.tokenizer)
    return [line for lines in records for line in lines]


def records_of(
    samples: Sequence[SampleRef], rewards: Sequence[float | None], version: int, tokenizer: Any
) -> list[list[dict[str, Any]]]:
    """Each sample's lines for samples.jsonl or eval_samples.jsonl, one per sequence.

    Staleness is counted from the weights of `version`.
    """
    records = []
    for (key, group, response), reward, trajectory in zip(
        samples, rewards, select(samples).trajectories(), strict=True
    ):
        record = {
            "row": group.prompt.row,
            "sample": key[1],
            "prompt": response.sample.prompt,
            "response": response.sample.response,
            "label": response.sample.label,
            "reward": reward,
            "truncated": response.sample.truncated,
            "staleness": _staleness(response.stats, version),
        }
        if group.prompt.id is not None:
            record["id"] = group.prompt.id
        if group.prompt.environment:
            record["environment"] = group.prompt.environment
        *earlier, last = trajectory.sequences
        lines = [record | text_fields(tokenizer, each, special=False) | token_fields(each) for each in earlier]
        records.append([*(line | {"earlier": True} for line in lines), record | token_fields(last)])
        if rated := response.rated:
            for line, reply_id in zip(records[-1], rated.ids, strict=True):
                line |= {"row": rated.place, "sample": rated.choice, "id": reply_id}
    return records


def text_fields(tokenizer: Any, sequence: TokenSequence, *, special: bool) -> dict[str, str]:
    """The prompt always has its special tokens, and the response if `special`."""
    prompt, response = readable_ids(sequence)
    return {
        "prompt": decode(tokenizer, prompt, special=True),
        "response": decode_after(tokenizer, prompt, response, special=special),
    }


def token_fields(sequence: TokenSequence) -> dict[str, Any]:
    """The recorder writes an image's digest in its place."""
    fields = {"prompt_ids": sequence.prompt_ids.tolist(), "response_ids": sequence.response_ids.tolist()}
    if sequence.images:
        fields["images"] = [each.image for each in sequence.images]
    if not sequence.action_mask.all():
        fields["action_mask"] = sequence.action_mask.astype(int).tolist()
    for name in ("temperatures", "top_ps"):
        if name in sequence.arrays:  # 0.3, and not float32's 0.30000001192092896
            fields[name] = [float(str(value)) for value in sequence.arrays[name]]
    return fields
