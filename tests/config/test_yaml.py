import math

import pytest

from async_rlhf.config import Config
from async_rlhf.config.yaml_file import read_options
from async_rlhf.errors import OptionsError
from tests.config.helpers import parse

TEXT = """\
# Ein Lauf
actor:
  model_name_or_path: policy
  adam:
    lr: 1e-5
data:
  input_template: "Für dich:\t{}"
  label_key: no
  no_shuffle: yes
algo.advantage:
  is_correction_level: off
critic:
"""
FLAGS = "--actor.adam.lr 0.00001 --data.input_template 'Für dich:\t{}' --data.label_key no --data.no_shuffle"
MODEL = "actor.model_name_or_path: policy\n"
LAUGHS = "".join(f", l{level + 1}: &l{level + 1} [{f'*l{level},' * 9}]" for level in range(20))
CHAIN = "".join(f", l{level + 1}: &l{level + 1} [*l{level}]" for level in range(1200))
MERGES = "&m0 {lr: 0.5}"
for level in range(15):
    MERGES = f"&m{level + 1} {{<<: [{MERGES}{f', *m{level}' * 9}]}}"


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / "a.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return Config.from_file(tmp_path / "a.yaml")

    return load


@pytest.mark.parametrize(
    "content",
    [
        *(TEXT.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        f"---\n{TEXT}---\n",
    ],
    ids=range(9),
)
def test_a_file_means_the_same_however_it_was_saved(load, content):
    assert load(content) == parse(FLAGS)


def test_lists_anchors_and_infinity(load):
    config = load(
        "actor: {model_name_or_path: policy, adam: &adam {lr: 1e-4, eps: 1e-6}}\n"
        "critic: {adam: {<<: *adam, lr: 1e-3}}\n"
        "data: {prompt_dataset: [a.csv, b.csv], prompt_probs: [0.7, 0.3]}\n"
        "reward: {clip_range: [-.inf, 5], weights: {math: 1}}\n"
    )
    assert (config.critic.adam.lr, config.critic.adam.eps) == (1e-3, 1e-6)
    assert (config.data.prompt_dataset, config.data.prompt_probs) == ("a.csv,b.csv", "0.7,0.3")
    assert (config.reward.clip_range, config.reward.weights) == ((-math.inf, 5), {"math": 1})


@pytest.mark.parametrize(
    ("value", "template"),
    [
        ("|\n  \t# a\tb {}\n  c\n", "\t# a\tb {}\nc\n"),
        ('"a\\\tb\n\t{}"', "a\tb {}"),
    ],
)
def test_tabs_stay_in_quoted_text_and_blocks(load, value, template):
    config = load(f"actor:\n  model_name_or_path: policy\ndata.input_template: {value}")
    assert config.data.input_template == template


def test_the_first_of_several_merges_wins(load):
    adam = load(
        f"{MODEL}critic.adam:\n  <<: [{{lr: 1}}, {{lr: 2, eps: 3}}]\n  <<: {{eps: 4, betas: [0.5, 0.6]}}"
    ).critic.adam
    assert (adam.lr, adam.eps, adam.betas) == (1, 3, (0.5, 0.6))


def test_values_in_a_json_option_are_what_was_typed(load):
    typed = "{a: 1e-6, b: '1e-6', c: 010, d: 1:30, e: 2025-01-02, f: false, g: [7, 0.5, null], <<: {a: 1, h: x}}"
    expected = {"a": 1e-6, "b": "1e-6", "c": "010", "d": "1:30", "e": "2025-01-02", "f": False, "g": [7, 0.5, None]}
    assert load(f"{MODEL}data.chat_template_kwargs: {typed}").data.chat_template_kwargs == expected | {"h": "x"}


@pytest.mark.parametrize(
    ("content", "line"),
    [
        (TEXT.replace("  ", "\t"), 3),
        (TEXT.replace("  adam", "\tadam"), 4),
        (TEXT.replace(": ", ":\t"), 3),
        (f"{MODEL}data.input_template: a\tb {{}}", 2),
        (TEXT.replace(": policy", ":\xa0policy"), 4),
        (f"```yaml\n{TEXT}```", 1),
    ],
    ids=range(6),
)
def test_tabs_and_pasted_text_are_refused_with_the_line_and_the_remedy(load, content, line):
    with pytest.raises(OptionsError, match=f"line {line}: .*not with tabs or no-break spaces, and remove any ```"):
        load(content)


def test_environments_keep_their_shape_for_their_options_to_read(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "environments:\n"
        "- &first {name: 007, prompts: [a.csv, b.csv], data: {label_key: no, chat_template_kwargs: {think: false}}}\n"
        "- {<<: *first, name: second, data: null}\n"
    )
    data = {"label_key": "no", "chat_template_kwargs": {"think": False}}
    first = {"name": "007", "prompts": ["a.csv", "b.csv"], "data": data}
    assert read_options(tmp_path / "a.yaml") == {"environments": [first, first | {"name": "second", "data": None}]}


def test_flags_and_later_files_override(tmp_path):
    (tmp_path / "a.yaml").write_text(TEXT, encoding="utf-8")
    (tmp_path / "b.yaml").write_text("actor.adam.lr: 0.5")
    config = parse(
        f"--data.no_shuffle=false --config {tmp_path}/a.yaml --config={tmp_path}/b.yaml --data.label_key null"
    )
    assert (config.data.no_shuffle, config.data.label_key, config.actor.adam.lr) == (False, None, 0.5)
    assert config.data.input_template == "Für dich:\t{}"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT + "actor:\n  adam: {lr: 1}", "line 14: actor.adam.lr was already given on line 5"),
        (TEXT + "train:\n  sead: 1", "line 14: Unknown option train.sead. Did you mean train.seed?"),
        (TEXT + "train: 3", "train is a section"),
        (TEXT + "train.seed:", "--train.seed needs a value"),
        (TEXT + "train.ema_beta: .nan", "must be a finite number"),
        (TEXT + "---\ntrain.seed: 1", "line 14: A second YAML document"),
        ("data.chat_template_kwargs:\n  a: 1\n  a: 2", "line 3: a was already given on line 2"),
        (f"critic.adam: {MERGES}", "repeat too much"),
        (TEXT.encode("cp1252"), "line 7: The text is not UTF-8"),
        ("data:\n  input_template: {}", "line 2: data.input_template takes a plain value"),
        ("logger.wandb.key: [hunter2", "not valid YAML"),
        ("logger.wandb: {key:hunter2}", "Did you mean logger.wandb.key?"),
        ("- a list", "Expected sections"),
        ("a: " + "[" * 600, "nested too deeply"),
        ("#" * 300_000, "over 256 KiB"),
        ("a:\n" + "- " * 60, "line 2: It is nested too deeply"),
        (f"data.chat_template_kwargs: {{l0: &l0 []{CHAIN}}}", "nested too deeply"),
        (f"data.chat_template_kwargs: {{l0: &l0 []{LAUGHS}}}", "Aliases (`*name`) repeat too much"),
        (f"data.prompt_dataset: [&long {'a' * 50_000}{', *long' * 20_000}]", "repeat too much"),
        ("critic.adam: &own {<<: *own}", "an alias within itself"),
        ("data.chat_template_kwargs: &own {a: [*own]}", "an alias within itself"),
        ("critic.adam: {<<: hunter2}", "line 1: Expected lines of `name: value`"),
        ("data.chat_template_kwargs: {a: !!bool hunter2}", "something that JSON cannot"),
        ('data.label_key: "\\UFFFFFFFF"', "not valid YAML"),
        ("a: " + "[" * 41 + "]" * 41, "line 1: It is nested too deeply"),
    ],
    ids=range(25),
)
def test_a_bad_file_is_refused_with_its_cause(load, content, message):
    with pytest.raises(OptionsError) as caught:
        load(content)
    assert message in str(caught.value)
    assert "hunter2" not in str(caught.value)


def test_a_missing_file(tmp_path):
    with pytest.raises(OptionsError, match=r"nowhere\.yaml: No such file"):
        Config.from_file(tmp_path / "nowhere.yaml")
