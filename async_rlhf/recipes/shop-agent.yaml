# GRPO teaches an agent on the OpenAI Agents SDK to look an answer up with its tools, and not to guess. It needs no GPU.
# It starts from the result of shop-sft. Held-out questions are evaluated before the first step and after the last.
#
#   pip install openai-agents
#   async-rlhf sft --recipe shop-sft
#   async-rlhf train --recipe shop-agent
actor:
  model_name_or_path: runs/shop-sft
  adam: {lr: 3e-6}
  lr_scheduler: constant
  lr_warmup_ratio: 0
data:
  prompt_dataset: async_rlhf/recipes/data/shop-train.jsonl
  label_key: label
  apply_chat_template: true
  max_len: 256
algo:
  advantage: {estimator: group_norm}
  kl: {init_coef: 0}
rollout:
  batch_size: 8
  n_samples_per_prompt: 6
  max_new_tokens: 32
train:
  agent_func_path: async_rlhf/recipes/shop_agent.py
  batch_size: 48
  max_steps: 10
eval:
  dataset: async_rlhf/recipes/data/shop-test.jsonl
  n_samples_per_prompt: 1
  temperature: 1
ckpt:
  output_dir: runs/shop-agent
