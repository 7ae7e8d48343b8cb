# A multi-turn agent that may call a calculator. The agent gives the reward, and the calculator's replies are
# not trained on. It needs no GPU.
#
#   async-rlhf train --config scripts/recipes/agent.yaml
actor:
  model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  adam: {lr: 1e-5}
  lr_scheduler: constant
data:
  prompt_dataset: scripts/examples/calculator_prompts.jsonl
  label_key: label
  apply_chat_template: true
  max_len: 512
agent:
  max_turns: 4
algo:
  advantage: {estimator: group_norm}
  kl: {init_coef: 0}
rollout:
  batch_size: 4
  n_samples_per_prompt: 8
  max_new_tokens: 48
train:
  agent_func_path: scripts/examples/calculator_agent.py
  batch_size: 32
  num_episodes: 4
  max_steps: 20
ckpt:
  output_dir: runs/agent
