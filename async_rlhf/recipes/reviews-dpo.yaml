# DPO teaches the result of reviews-sft to prefer the warm review, with no reward model.
# The pairs are model-written and model-labelled.
#
#   async-rlhf dpo --recipe reviews-dpo
algo: {name: dpo}
model: {model_name_or_path: runs/reviews-sft, beta: 0.3, nll_loss_coef: 0.2}
adam: {lr: 3e-5}
data:
  dataset: async_rlhf/recipes/data/reviews-pairs-train.jsonl
  max_len: 64
train:
  batch_size: 16
eval:
  dataset: async_rlhf/recipes/data/reviews-pairs-test.jsonl
ckpt:
  output_dir: runs/reviews-dpo
