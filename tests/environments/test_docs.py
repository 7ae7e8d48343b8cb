import re
from pathlib import Path

from async_rlhf.environments.agents import open_agent
from async_rlhf.types import Reward
from testkit import tiny
from tests.environments.agents.support import SAMPLING, BareTokenizer, Script, make_prompt
from tests.environments.rewards.support import configure, grader, rewards, samples, write

PAGES = "".join(
    (Path(__file__).parents[2] / "docs" / "guides" / name).read_text() for name in ("rewards.md", "agents.md")
)
EXAMPLES = dict(re.findall(r"```python\n# (\S+)\n(.*?)```", PAGES, re.DOTALL))


async def test_the_reward_examples(tmp_path):
    native, boxed = (write(tmp_path / name, EXAMPLES[name]) for name in ("reward.py", "boxed.py"))
    async with grader(remote_url=native, workers=1) as file:
        assert rewards(await file.compute_rewards(samples("7", "no", label=7))) == [0.999, -0.002]
    async with grader(remote_url=boxed, workers=1) as file:
        outcomes = await file.compute_rewards(samples(r"\boxed{2/4}", "no", label="1/2"))
    assert outcomes == [Reward(1.0, 1.0, {"answered": 1.0}), Reward(0.0, 0.0, {"answered": 0.0})]


async def test_the_agent_example(tmp_path):
    tokenizer = tiny.make_tokenizer()
    config = configure(train={"agent_func_path": write(tmp_path / "guessing.py", EXAMPLES["guessing.py"])})
    async with open_agent(config, BareTokenizer(tokenizer), 64) as runner:
        played = await runner.run(make_prompt(tokenizer, "q:", label=7), 0, SAMPLING, Script(tokenizer, "3", "7"))
    assert (played.sample.response, played.outcomes["agent"].reward) == ("3wrong. try again:\n7", 1.0)
