"""Whole runs with each kind of grader, agents, filtering and evaluation."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from async_rlhf import OptionsError, RewardError, train
from testkit import runs, tiny

REWARD_FILE = """
def reward_func(queries, prompts, labels):
    [query], [prompt], [label] = queries, prompts, labels
    assert query.startswith(prompt)
    return {"rewards": [len(query) - len(prompt) + int(label)], "extra_logs": {"label_length": [len(label)]}}
"""
AGENT_FILE = """
from openrlhf.utils.agent import AgentInstanceBase, MultiTurnAgentExecutor

class Counter(AgentInstanceBase):
    def __init__(self):
        self.turns = 0

    async def reset(self, states, **kwargs):
        return {"observation": states["observation"]}

    async def step(self, states, **kwargs):
        self.turns += 1
        letters = sum(map(str.isalpha, states["action_text"]))  # the tool
        return {"rewards": letters, "environment_feedback": f"[{letters}]", "done": self.turns == 2}

class AgentExecutor(MultiTurnAgentExecutor):
    def __init__(self):
        super().__init__(Counter)
"""


@pytest.fixture
def flaky_server():
    """Every third call is a 503, and the prompt "q 1:" is always refused."""
    calls = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            calls.append(request)
            status = 400 if request["prompts"] == ["q 1:"] else 503 if len(calls) % 3 == 0 else 200
            body = json.dumps({"rewards": [len(request["query"][0])]}).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/reward"
        server.shutdown()


async def test_a_reward_file_a_function_and_a_model_add_up_by_their_weights(configure, tiny_model, tmp_path):
    (tmp_path / "reward.py").write_text(REWARD_FILE)
    options = {"reward.remote_url": str(tmp_path / "reward.py"), "data.label_key": "answer"}
    options |= {"reward.model_name_or_path": tiny_model(classifier=True, num_labels=1)}
    config = configure(options | {"reward.weights": {"file": 0.1, "function": 2, "model": -1}})
    result = await train(config, prompts=[{"input": "q:", "answer": "007"}], reward=runs.letters)
    metrics = result.metrics
    assert metrics["label_length"] == 3
    assert metrics["reward/file"] > 7
    parts = 0.1 * metrics["reward/file"] + 2 * metrics["reward/function"] - metrics["reward/model"]
    assert metrics["reward"] == pytest.approx(parts)
    assert metrics["actor_grad_norm"] > 0


async def test_a_flaky_server_is_retried_and_a_failed_prompt_gives_its_place_back(configure, flaky_server):
    config = configure({"reward.remote_url": flaky_server, "reward.retries": 8, "train.max_steps": 1})
    result = await train(config, prompts=runs.prompts(8))
    assert [sample["row"] for sample in runs.lines(config, "samples")] == sorted([0, 2, 3, 4] * 4)
    assert (result.metrics["reward_failures"], result.metrics["dropped/failed"]) == (4, 1)


async def test_a_failed_sample_is_left_out_and_zero_is_a_score(configure):
    answers = iter([1, None, 0.0, float("nan")])
    config = configure({"reward.max_concurrency": 1})
    result = await train(config, prompts=["q"], reward=lambda sample: next(answers))
    assert [sample["reward"] for sample in runs.lines(config, "samples")] == [1, 0]
    assert result.metrics["reward_failures"] == 2


@pytest.mark.parametrize("count", [1, 4, 100])
async def test_when_every_reward_fails_the_run_stops_with_the_traceback(count, configure):
    def broken(sample):
        return sample.columns["missing"]

    with pytest.raises(RewardError, match=r"(?s)in broken.*KeyError: 'missing'"):
        await train(configure(), prompts=runs.prompts(count), reward=broken)


async def test_a_reward_that_breaks_late_loses_no_training(configure):
    config = configure({"ckpt.load_enable": True})
    with pytest.raises(RewardError):
        await train(config, prompts=["q"] * 8 + ["broken"] * 4, reward=lambda s: None if s.prompt == "broken" else 1)
    assert [path.name for path in config.checkpoint_dir.glob("global_step*")] == ["global_step2"]


async def test_a_reward_that_breaks_in_an_evaluation_loses_no_training(configure):
    config = configure({"eval.steps": 2})
    before_training = iter([1] * 32)

    def reward(sample):
        return sample.prompt == "q" or next(before_training, None)

    with pytest.raises(RewardError):
        await train(config, prompts=["q"] * 12, eval_prompts=["x"] * 8, reward=reward)
    assert [path.name for path in config.checkpoint_dir.glob("global_step*")] == ["global_step2"]
    assert len(runs.lines(config, "metrics")) == 2


async def test_a_reward_reads_the_tokens_that_are_trained(configure):
    read = []

    def reward(sample):
        read.append((sample.response, sample.response_ids))
        return len(sample.response)

    config = configure({"train.max_steps": 1})
    await train(config, prompts=runs.prompts(4), reward=reward)
    trained = [(sample["response"], sample["response_ids"]) for sample in runs.lines(config, "samples")]
    assert len({tuple(ids) for _, ids in trained}) > 4, "a group's replies differ"
    assert sorted(read) == sorted(trained)


async def test_an_openrlhf_agent_trains_on_its_own_tokens_and_not_on_the_tools(configure, tmp_path):
    (tmp_path / "agent.py").write_text(AGENT_FILE)
    config = configure({"train.agent_func_path": str(tmp_path / "agent.py"), "train.max_steps": 2})
    result = await train(config, prompts=runs.prompts(8))
    samples = [sample for sample in runs.lines(config, "samples") if sample["step"] == 2]
    with_tool = [sample for sample in samples if "action_mask" in sample]  # the others ran out of tokens first
    assert len(with_tool) >= 4
    masked = [[i for i, own in zip(s["response_ids"], s["action_mask"], strict=True) if not own] for s in with_tool]
    assert all(re.fullmatch(r"\[\d+\]", tiny.make_tokenizer().decode(ids)) for ids in masked)
    assert result.metrics["response_tokens"] == sum(len(s["response_ids"]) for s in samples) - sum(map(len, masked))
    assert result.metrics["logprob_gap"] < 1e-5, "the second turn was sampled after the same ids that are trained"
    assert result.metrics["actor_grad_norm"] > 0


async def test_a_native_agent_may_leave_the_reward_to_the_sources(configure):
    async def agent(episode):
        await episode.generate()
        await episode.observe("!!")
        await episode.generate()

    config = configure({"algo.advantage.estimator": "gae"})
    result = await train(config, prompts=runs.prompts(4), agent=agent, reward=lambda sample: "!!" in sample.response)
    assert result.metrics["reward"] == 1
    assert result.metrics["response_tokens"] == (result.metrics["response_length"] - 2) * 16


async def test_dynamic_filtering_refills_the_batch(configure):
    config = configure({"algo.dynamic_filtering_enable": True, "train.max_steps": 1})
    rows = [{"input": "q", "score": score} for score in (0.5, 1, 0.5, 0, 1, 0.5, 0.5, 0.5)]
    result = await train(config, prompts=rows, reward=lambda sample: sample.columns["score"])
    assert [sample["row"] for sample in runs.lines(config, "samples")[::4]] == [0, 2, 5, 6]
    assert result.metrics["dynamic_filtering_pass_rate"] == pytest.approx(100 * 4 / 7)


@pytest.mark.parametrize("episodes", [1, 10**6])
async def test_filtering_that_rejects_everything_ends_with_an_explanation(episodes, configure):
    config = configure({"algo.dynamic_filtering_enable": True, "train.num_episodes": episodes})
    with pytest.raises(RewardError, match="strictly between 0 and 1, and theirs were from 1 to 1"):
        await train(config, prompts=runs.prompts(6), reward=lambda sample: 1)


async def test_evaluation_reports_each_source_and_keeps_the_best_checkpoint(configure):
    config = configure({"eval.steps": 1, "eval.n_samples_per_prompt": 2, "reward.max_concurrency": 1})
    scores = {"a": iter([1, 1, 0, 0, 1, 0, 0, 0]), "b": iter([1] * 8)}

    def reward(sample):
        return next(scores[sample.columns["datasource"]]) if "datasource" in sample.columns else runs.letters(sample)

    held_out = [{"input": "q", "datasource": "a"}, {"input": "q", "datasource": "b"}]
    await train(config.updated({"ckpt.max_num": 1}), prompts=runs.prompts(12), eval_prompts=held_out, reward=reward)
    second = runs.lines(config, "metrics")[1]
    assert (second["eval_a_pass1"], second["eval_a_pass2"], second["eval_b_pass1"]) == (0.5, 1, 1)
    assert sorted(path.name for path in config.checkpoint_dir.glob("global_step*")) == ["global_step2", "global_step3"]


async def test_the_best_score_survives_a_resume(configure):
    config = configure({"eval.steps": 1, "ckpt.save_steps": 1, "ckpt.max_num": 1, "ckpt.load_enable": True})
    for steps, score in ((1, 0.9), (3, 0.1)):
        given = {"prompts": runs.prompts(12), "eval_prompts": ["x"], "reward": lambda _, score=score: score}
        await train(config.updated({"train.max_steps": steps}), **given)
    assert sorted(path.name for path in config.checkpoint_dir.glob("global_step*")) == ["global_step1", "global_step3"]


async def test_evaluation_works_with_a_reward_model_and_greedy_decoding(configure, tiny_model):
    options = {"reward.model_name_or_path": tiny_model(classifier=True, num_labels=2), "reward.class_label": "LABEL_1"}
    config = configure(options | {"eval.steps": 1, "eval.temperature": 0})
    metrics = (await train(config, prompts=["q"], eval_prompts=["a", "b"])).metrics
    assert 0 < metrics["eval_default_pass1"] == pytest.approx(metrics["eval_default_pass4"]) != 1


@pytest.mark.parametrize(
    ("options", "given", "message"),
    [
        ({}, {"prompts": ["q"]}, "There is no reward"),
        ({}, {"reward": runs.letters}, "There are no prompts"),
        ({"eval.steps": 1}, {"prompts": ["q"], "reward": runs.letters}, "nothing to evaluate on"),
        ({"reward.weights": {"maths": 1}}, {"prompts": ["q"], "reward": runs.letters}, "'maths'"),
    ],
)
async def test_a_run_that_lacks_a_part_is_refused_before_it_writes_anything(options, given, message, configure):
    config = configure(options)
    with pytest.raises(OptionsError, match=message):
        await train(config, **given)
    assert not Path(config.ckpt.output_dir).exists()
