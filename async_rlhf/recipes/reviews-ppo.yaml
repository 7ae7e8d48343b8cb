# PPO trains the result of reviews-sft against the reward model of reviews-rm, from which its critic starts too.
#
#   async-rlhf train --recipe reviews-ppo
actor:
  model_name_or_path: runs/reviews-sft
  adam: {lr: 3e-5}
  lr_scheduler: constant
critic:
  adam: {lr: 3e-5}
  lr_scheduler: constant
reward:
  model_name_or_path: runs/reviews-rm
  normalize_enable: true
data:
  prompt_dataset: async_rlhf/recipes/data/reviews-prompts-train.jsonl
  max_len: 64
algo:
  kl: {init_coef: 0.05}
rollout:
  batch_size: 32
  max_new_tokens: 28
train:
  batch_size: 32
  num_episodes: 2
  max_steps: 20
ckpt:
  output_dir: runs/reviews-ppo
