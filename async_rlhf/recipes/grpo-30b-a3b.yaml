# GRPO for a mixture of experts on competition maths, for one node of 8 GPUs with 80 GB each. Each GPU trains 16 of a
# layer's 128 experts, and the update takes the experts that the sampler took. The node needs about 950 GB of host
# memory at a checkpoint. Not yet run on GPUs.
#
#   async-rlhf train --recipe grpo-30b-a3b
actor:
  model_name_or_path: Qwen/Qwen3-30B-A3B
  num_gpus_per_node: 8
  adam: {lr: 1e-6}
  lr_scheduler: constant_with_warmup
  gradient_checkpointing_enable: true
  eps_clip_low_high: [0.2, 0.28]
  loss_agg_mode: token-mean
reward:
  checker: math
data:
  prompt_dataset: zhuzilin/dapo-math-17k
  input_key: prompt
  label_key: label
  apply_chat_template: true
  max_len: 10240
algo:
  advantage: {estimator: group_norm}
  kl: {init_coef: 0}
rollout:
  batch_size: 64
  n_samples_per_prompt: 8
  max_new_tokens: 8192  # the model thinks before it answers
train:
  batch_size: 256
  max_tokens_per_gpu: 10240
  colocate_all: true
cluster:
  device: cuda
ds:
  zero_stage: 3
  expert_parallel_size: 8
  enable_sleep: true
vllm:
  tensor_parallel_size: 4  # a whole copy would leave no room for the actor during the weight sync
  gpu_memory_utilization: 0.7
  enable_prefix_caching: true
ckpt:
  output_dir: runs/grpo-30b-a3b
  save_steps: 20
  max_num: 2
  load_enable: true
