# GRPO teaches a 256M vision model to count the dots of one colour in a picture, against the maths checker.
# It needs no GPU. Held-out pictures are evaluated before the first step and after the last.
#
#   async-rlhf train --recipe counting
#   async-rlhf report runs/counting
actor:
  model_name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
  freeze_visual_encoder: true  # so each picture is encoded once in the whole run
  adam: {lr: 1e-5}
  lr_scheduler: constant
  lr_warmup_ratio: 0
reward:
  checker: math
data:
  prompt_dataset: async_rlhf/recipes/data/counting-train.jsonl
  label_key: label
  apply_chat_template: true
  max_len: 128
  max_images_per_prompt: 1
  processor_kwargs: {do_image_splitting: false}  # one tile of 64 tokens, and not 17
algo:
  advantage: {estimator: group_norm}
  kl: {init_coef: 0}
rollout:
  batch_size: 16
  n_samples_per_prompt: 8
  max_new_tokens: 8
train:
  batch_size: 128
  num_episodes: 3
eval:
  dataset: async_rlhf/recipes/data/counting-test.jsonl
  n_samples_per_prompt: 1
  temperature: 0
ckpt:
  output_dir: runs/counting
