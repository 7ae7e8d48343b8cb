"""Under LoRA the untrained rows of chat tokens are trained too, and reach every place that the weights go."""

import pytest
import torch
from peft import PeftModel

from async_rlhf.checkpoints import tensors
from async_rlhf.config import Config
from async_rlhf.engines.engine import Request, Sampling
from async_rlhf.engines.local.engine import TransformersEngine
from async_rlhf.errors import CheckpointError, OptionsError
from async_rlhf.models.adapters import lora
from async_rlhf.models.device import Device
from async_rlhf.models.roles.actor import Actor
from async_rlhf.models.roles.reference import AdapterOffReference, Reference
from async_rlhf.run.conversion import convert
from async_rlhf.run.folder.weights import SavedPolicy
from testkit import tiny
from testkit.training import train_step
from tests.models.adapters.support import CHATS, END, OPEN, change, save, save_adapter, scores_of
from tests.models.parallel.support import SPLIT, assert_same_as_one_rank
from tests.models.support import (
    CPU,
    assert_close,
    first_gradients,
    make_config,
    make_experiences,
    plain_actor_loss,
    plain_model,
    trained_weights,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

LORA = {"ds.lora.rank": 4}


def rows_in(weights):
    return {name: tensor for name, tensor in weights.items() if "lora_row" in name}


def trained(path, options=(), device=CPU):
    actor = Actor(make_config(path, LORA | dict(options)), device, 2)
    train_step(actor, make_experiences(CHATS))
    return actor


@pytest.mark.parametrize(("kind", "rows"), [("qwen", "shared"), ("llama", "zero"), ("llama", "mean")])
def test_a_policy_learns_to_stop(base, kind, rows):
    options = {"algo.name": "sft", "actor.adam.lr": 0.02, "actor.lr_scheduler": "constant", **LORA}
    config = Config(**options, **{"actor.model_name_or_path": base(kind, rows), "data.max_len": 64})
    actor = Actor(config, CPU, 30)
    for _ in range(30):
        train_step(actor, make_experiences(CHATS))
    assert min(scores[-1] for scores in actor.forward(CHATS)) > -0.2


def test_only_untrained_rows_that_a_chat_needs_are_trained(base):
    def names(path, options=()):
        return set(rows_in(trained_weights(Actor(make_config(path, LORA | dict(options)), CPU, 0))))

    embedded = {f"model.embed_tokens.lora_row_{token}" for token in (OPEN, END)}
    assert names(base("llama", "trained")) == set()
    assert names(base("llama")) == {*embedded, f"lm_head.lora_row_{END}"}
    assert names(base("qwen")) == embedded
    assert names(base("llama"), {"ds.lora.target_modules": ["q_proj", "lm_head"]}) == embedded


@pytest.mark.parametrize("kind", ["llama", "gemma2"])  # the second is tied, scales its embedding and caps its logits
def test_a_row_gets_the_gradient_that_it_has_in_the_plain_model(base, kind, monkeypatch):
    monkeypatch.setattr(Device, "logit_slice", 1)  # so that the rows lie in a later slice
    actor, model = trained(base(kind), {"actor.max_norm": 0}), plain_model(base(kind))
    plain_actor_loss(model, make_experiences(CHATS)).backward()
    assert actor.network.slices_head
    gradients = rows_in(first_gradients(actor))
    assert gradients
    for name, gradient in gradients.items():
        layer, _, token = name.partition(".lora_row_")
        assert_close(gradient, model.get_submodule(layer).weight.grad[int(token)])


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2"])
def test_the_rows_reach_the_generator_the_export_and_the_adapter_but_not_the_reference(base, kind, tmp_path):
    path = base(kind)
    actor, model = trained(path), plain_model(path)
    scores = actor.forward(CHATS)
    assert_close(AdapterOffReference(actor).forward(CHATS), Reference(make_config(path), CPU).forward(CHATS), 0, 0)
    assert_close(scores_of(actor.shared_model()), scores)
    model.load_state_dict(dict(actor.weights(torch.float32, checkpoint_names=False)), strict=True)
    assert_close(scores_of(model), scores)

    actor.export(tmp_path)
    assert_close(scores_of(plain_model(tmp_path)), scores)
    assert_close(scores_of(PeftModel.from_pretrained(plain_model(path), tmp_path / "adapter")), scores)
    assert_close(Reference(make_config(str(tmp_path / "adapter")), CPU).forward(CHATS), scores)


async def test_an_engine_that_shares_the_model_samples_with_the_rows(base):
    actor = trained(base("qwen"))
    engine = TransformersEngine(actor.config, CPU, actor.shared_model())
    [reply] = await engine.generate(Request(CHATS[0].last.prompt_ids, [0], Sampling(4)))
    await engine.close()
    assert_close([reply.log_probs], actor.forward([tiny.trajectory(CHATS[0].last.prompt_ids, reply.token_ids)]))


def test_in_bfloat16_both_sides_of_a_tie_get_the_same_rows(base):
    actor = trained(base("qwen"), device=Device(CPU.torch, torch.bfloat16))
    sent, stored = dict(actor.weights(torch.bfloat16, checkpoint_names=False)), plain_model(base("qwen")).lm_head.weight
    assert torch.equal(sent["lm_head.weight"], sent["model.embed_tokens.weight"])
    assert (sent["lm_head.weight"] != stored.bfloat16()).any(1).nonzero()[:, 0].tolist() == [OPEN, END]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "sharded"), [("llama", {}), ("qwen", SPLIT)], ids=["fsdp", "tensor"])
def test_two_ranks_give_the_same_rows(two_ranks, base, kind, sharded):
    assert_same_as_one_rank(two_ranks, Actor, base(kind), LORA, sharded, make_experiences(CHATS))


def resume(actor, folder):
    tensors.load(state := actor.state_dict(), folder / "actor")
    actor.load_state_dict(state)


@pytest.mark.parametrize("had_rows", [True, False])
def test_a_checkpoint_resumes_and_exports_with_its_rows_or_without_any(base, had_rows, tmp_path, monkeypatch):
    path = base("llama")
    with monkeypatch.context() as patch:
        if not had_rows:
            patch.setattr(lora, "add_token_rows", lambda *_: [])
        save(first := trained(path), tmp_path)
    second = trained(path, {"actor.adam.lr": 0.1})
    resume(second, tmp_path)
    assert_close(second.forward(CHATS), first.forward(CHATS), 0, 0)
    convert(SavedPolicy(tmp_path, path, {"actor.model_name_or_path": path, **LORA}, False, {}), tmp_path / "out")
    assert_close(scores_of(plain_model(tmp_path / "out")), first.forward(CHATS))


def test_a_checkpoint_s_rows_are_never_dropped(base, tmp_path):
    save(trained(base("llama")), tmp_path)
    with pytest.raises(CheckpointError, match=f"has trained model.lm_head.lora_row_{END}"):
        resume(trained(base("llama"), {"data.tokenizer_chat_template": tiny.CHAT_TEMPLATE}), tmp_path)


def test_peft_s_own_trainable_tokens_are_merged_or_refused(base, tmp_path):
    tuned = save_adapter(plain_model(base("qwen")), tmp_path, trainable_token_indices=[END, 9])
    assert_close(Reference(make_config(str(tmp_path)), CPU).forward(CHATS), scores_of(tuned))
    change(tmp_path, trainable_token_indices=[END, 72])
    with pytest.raises(OptionsError, match="trainable tokens do not fit"):
        Reference(make_config(str(tmp_path)), CPU)
    save_adapter(plain_model(base("qwen")), tmp_path, trainable_token_indices={"lm_head": [END]})
    with pytest.raises(OptionsError, match="unties lm_head"):
        Reference(make_config(str(tmp_path)), CPU)
