"""Every supported architecture gives the numbers of its own forward in every role, with LoRA and without."""

import functools

import pytest
import transformers

from async_rlhf.errors import OptionsError
from async_rlhf.models.roles.critic import Critic
from async_rlhf.models.roles.reference import Reference
from testkit import architectures, tiny
from testkit.supported_models import SUPPORTED
from testkit.training import train_step
from tests.models import matrix
from tests.models.support import CPU, make_config, make_experiences

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def cells(*quick):
    return [
        pytest.param(kind, lora, id=(name := f"{kind}-{tuning}"), marks=[pytest.mark.slow] * (name not in quick))
        for kind in SUPPORTED
        for lora, tuning in enumerate(["full", "lora"])
    ]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def build(kind):
        if kind not in transformers.CONFIG_MAPPING:
            pytest.skip(f"transformers {transformers.__version__} has no {kind}")
        return matrix.save(tmp_path_factory.mktemp(kind), kind)

    return build


@pytest.mark.parametrize(("kind", "lora"), cells("gemma4_text-full", "llama4-lora", "mistral3-full"))
def test_the_actor_the_reference_the_engines_and_the_export(saved, kind, lora, tmp_path, caplog):
    actor, claimed = matrix.check_actor(saved(kind), tmp_path, lora), SUPPORTED[kind]
    assert ("Generation will be slow" not in caplog.text) == claimed.batches
    assert actor.network.packs and actor.network.slices_head
    assert "without a cache" not in caplog.text


@pytest.mark.parametrize(("kind", "lora"), cells("llama4-full", "gemma4-lora"))
def test_the_critic_and_its_export_as_a_reward_model(saved, kind, lora, tmp_path):
    matrix.check_critic(saved(kind), tmp_path, lora)


@pytest.mark.slow
@pytest.mark.parametrize("kind", SUPPORTED)
def test_the_sequence_classifier(saved, kind, tmp_path):
    path = saved(kind)
    if not matrix.has_classifier(kind):
        pytest.skip("transformers has no classifier for it")
    matrix.check_classifier(path, tmp_path)


def test_the_matrix_has_every_architecture():
    assert SUPPORTED.keys() == architectures.ARCHITECTURES.keys()


def test_a_model_that_looks_ahead_is_refused_as_it_loads(tmp_path):
    """XLM is listed as a language model, and is causal only if its config says so."""
    sizes = {"vocab_size": 64, "emb_dim": 32, "n_layers": 1, "n_heads": 2, "init_std": 0.2}
    transformers.XLMWithLMHeadModel(transformers.XLMConfig(**sizes, is_decoder=True)).save_pretrained(tmp_path)
    with pytest.raises(OptionsError, match="see the tokens after it"):
        Reference(make_config(str(tmp_path)), CPU)


@pytest.mark.slow
def test_a_critic_of_another_kind_works_or_is_told_why_not(model_of, tmp_path):
    assert train_step(Critic(make_config(model_of("bert")), CPU, 1), make_experiences())["critic_grad_norm"] > 0

    sizes = {"vocab_size": 64, "n_embd": 32, "dff": 32, "n_layer": 1, "n_head": 2}
    transformers.CTRLLMHeadModel(transformers.CTRLConfig(**sizes)).save_pretrained(tmp_path / "ctrl")
    tiny.make_tokenizer().save_pretrained(tmp_path / "ctrl")
    matrix.check_critic(str(tmp_path / "ctrl"), tmp_path / "critic", lora=False)

    sizes = {"vocab_size": 64, "d_model": 32, "decoder_layers": 1, "decoder_ffn_dim": 32}
    transformers.BartForCausalLM(transformers.BartConfig(**sizes)).save_pretrained(tmp_path / "bart")
    with pytest.raises(OptionsError, match="cannot carry a value head"):
        Critic(make_config(str(tmp_path / "bart")), CPU, 1)


@pytest.mark.slow
def test_another_image_text_model_works_or_is_told_why_not(tmp_path):
    def save(kind, **parts):
        settings = transformers.AutoConfig.for_model(kind, **parts)
        transformers.AutoModelForImageTextToText.from_config(settings).save_pretrained(tmp_path / kind)
        tiny.make_tokenizer().save_pretrained(tmp_path / kind)
        return matrix.disturb(tmp_path / kind)

    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}}
    tower = {"depth": 1, "embed_dim": 32, "hidden_size": 128, "num_heads": 2}
    path = save("qwen2_vl", text_config=architectures.DENSE | rope, vision_config=tower)
    matrix.check_actor(path, tmp_path / "actor", lora=False)
    matrix.check_critic(path, tmp_path / "critic", lora=False)

    path = save("blip", text_config=architectures.DENSE, vision_config=architectures.TOWER)
    with pytest.raises(OptionsError, match=r"for text alone.*pixel_values"):
        Reference(make_config(path), CPU)
